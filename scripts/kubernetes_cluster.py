"""Kubernetes' own API server on the loopback, with a stand-in for the nodes that run its pods.

The server checks every object and every permission as it would anywhere. The stand-in starts each
pod's container with its arguments, its variables and its volumes. It has no scheduler, no pod
network, no limits on memory or cores, and runs no hooks.
"""

import json
import secrets
import shutil
import ssl
import urllib.request
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from containers import Container, Program, free_port, output_of, wait_until


class ApiServer:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate = folder / "apiserver.crt"
        #: The file with which kubectl and spark-submit act as the administrator.
        self.config = folder / "kubeconfig"
        self._token = secrets.token_hex()
        store = self._start_etcd(folder, cleanup)
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        output_of("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        options = {
            "etcd-servers": store,
            "cert-dir": folder,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            # Otherwise a watch needs a newer etcd than conda-forge's.
            "feature-gates": "WatchList=false",
            "secure-port": self.port,
            "service-cluster-ip-range": "10.0.0.0/24",
            "authorization-mode": "RBAC",
            "token-auth-file": folder / "tokens",
            "service-account-issuer": self.url,
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
        }
        command = ["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())]
        self._server = cleanup.enter_context(closing(Program(command, folder / "apiserver.log")))
        wait_until(self._is_ready, "the API server")
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(config))

    def kubectl(self, *words: object) -> str:
        cache = f"--cache-dir={self.config.parent / 'cache'}"
        return output_of("kubectl", f"--kubeconfig={self.config}", cache, *words)

    def request(self, path: str, patch: object = None) -> bytes:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/merge-patch+json",
        }
        data = json.dumps(patch).encode() if patch else None
        method = "PATCH" if patch else "GET"
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        trust = ssl.create_default_context(cafile=self.certificate)
        with urllib.request.urlopen(request, context=trust, timeout=60) as response:
            return response.read()

    def _start_etcd(self, folder: Path, cleanup: ExitStack) -> str:
        clients = f"http://127.0.0.1:{free_port()}"
        peers = f"http://127.0.0.1:{free_port()}"
        command = ["etcd", f"--data-dir={folder / 'etcd'}", "--unsafe-no-fsync"]
        command += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
        command += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
        command.append(f"--initial-cluster=default={peers}")
        cleanup.enter_context(closing(Program(command, folder / "etcd.log")))
        return clients

    def _is_ready(self) -> bool:
        if self._server.process.poll() is not None:
            raise RuntimeError(f"the API server has ended. See {self._server.log}.")
        with suppress(OSError):
            return self.request("/readyz") == b"ok"
        return False


class Node:
    """Runs the pods of one namespace. `claims` has a folder for each PersistentVolumeClaim."""

    def __init__(
        self, server: ApiServer, namespace: str, folder: Path, claims: dict[str, Path]
    ) -> None:
        self._server = server
        self._namespace = namespace
        self._folder = folder
        self._claims = claims
        self._running: dict[str, Container] = {}
        #: The address of each pod that has been started.
        self.addresses: dict[str, str] = {}
        #: The exit status of each that has ended by itself.
        self.ended: dict[str, int] = {}

    def sync(self) -> None:
        """Starts the new pods, reports those that have ended, and ends the deleted ones."""
        pods = {each["metadata"]["name"]: each for each in self._get("pods")["items"]}
        for name, container in list(self._running.items()):
            status = container.process.poll()
            if status is not None:
                self.ended[name] = status
                if name in pods:
                    phase = "Failed" if status else "Succeeded"
                    self._report(pods[name], phase, {"terminated": {"exitCode": status}})
            if status is not None or name not in pods:
                self._running.pop(name).close()
        for name, pod in pods.items():
            if name not in self.addresses:
                # Spark may make a pod before the objects that it refers to.
                with suppress(LookupError, HTTPError):
                    self._start(pod)

    def close(self) -> None:
        for container in self._running.values():
            container.close()

    def _start(self, pod: dict[str, Any]) -> None:
        name = pod["metadata"]["name"]
        address = f"127.0.1.{len(self.addresses) + 1}"
        (spec,) = pod["spec"]["containers"]
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        mounts = {
            each["mountPath"]: self._volume(pod, volumes[each["name"]])
            for each in spec["volumeMounts"]
        }
        fields = {"status.podIP": address, "metadata.name": name}
        environment = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._server.port),
        }
        for each in spec["env"]:
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            environment[each["name"]] = fields[field] if field else each.get("value", "")
        hosts = self._services(self.addresses | {name: address})
        log = self._folder / f"{name}.log"
        self._running[name] = Container(
            spec["image"], spec["args"], log, environment, mounts, hosts
        )
        self.addresses[name] = address
        self._report(pod, "Running", {"running": {}})

    def _services(self, addresses: dict[str, str]) -> dict[str, str]:
        """What the cluster's DNS would answer. Spark's only services are those of its drivers."""
        hosts = {}
        for service in self._get("services")["items"]:
            selector = ",".join(map("=".join, service["spec"]["selector"].items()))
            for pod in self._get(f"pods?labelSelector={selector}")["items"]:
                host = f"{service['metadata']['name']}.{self._namespace}.svc"
                hosts[host] = addresses[pod["metadata"]["name"]]
        if not hosts:
            raise LookupError("the driver has no service yet")
        return hosts

    def _volume(self, pod: dict[str, Any], volume: dict[str, Any]) -> Path:
        if "persistentVolumeClaim" in volume:
            claim = volume["persistentVolumeClaim"]["claimName"]
            self._get(f"persistentvolumeclaims/{claim}")
            return self._claims[claim]
        folder = self._folder / pod["metadata"]["name"] / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        if "configMap" in volume:
            files = self._get(f"configmaps/{volume['configMap']['name']}").get("data", {})
            for name, text in files.items():
                (folder / name).write_text(text)
        elif "projected" in volume:
            account = pod["spec"]["serviceAccountName"]
            token = self._server.kubectl("create", "token", account, "-n", self._namespace)
            (folder / "token").write_text(token)
            (folder / "namespace").write_text(self._namespace)
            shutil.copy(self._server.certificate, folder / "ca.crt")
        return folder

    def _report(self, pod: dict[str, Any], phase: str, state: object) -> None:
        name = pod["metadata"]["name"]
        (spec,) = pod["spec"]["containers"]
        container = {"name": spec["name"], "image": spec["image"], "state": state}
        status = {"phase": phase, "podIP": self.addresses[name], "containerStatuses": [container]}
        with suppress(HTTPError):
            self._server.request(self._path(f"pods/{name}/status"), {"status": status})

    def _get(self, name: str) -> Any:
        return json.loads(self._server.request(self._path(name)))

    def _path(self, name: str) -> str:
        return f"/api/v1/namespaces/{self._namespace}/{name}"
