import line_data
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
x, y = line_data.half(strategy.cluster_resolver.task_id)
with strategy.scope():
    slope = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)


def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(slope * x - y))
    slope.assign_sub(0.3 * tape.gradient(loss, slope))


for _ in range(40):
    strategy.run(step)
print(f"slope {slope.numpy():.2f}")
