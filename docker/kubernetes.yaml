# What a sparkdl job needs on Kubernetes. docs/containers.md has the commands.
apiVersion: v1
kind: Namespace
metadata: { name: sparkdl }
---
# The driver runs under this account, and starts the executors' pods itself.
apiVersion: v1
kind: ServiceAccount
metadata: { name: spark, namespace: sparkdl }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: spark, namespace: sparkdl }
rules:
  - apiGroups: [""]
    resources: [pods, services, configmaps, persistentvolumeclaims]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: spark, namespace: sparkdl }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: spark }
subjects:
  - { kind: ServiceAccount, name: spark, namespace: sparkdl }
---
# The job's prototxt files, its data and its models. Only the driver mounts it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: job, namespace: sparkdl }
spec:
  accessModes: [ReadWriteOnce]
  resources: { requests: { storage: 10Gi } }
