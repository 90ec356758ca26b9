import line_data
from mpi4py import MPI

world = MPI.COMM_WORLD
x, y = line_data.half(world.rank)
slope = 0.0
for _ in range(40):
    gradient = float((2 * (slope * x - y) * x).mean())
    slope -= 0.3 * world.allreduce(gradient) / world.size
print(f"slope {slope:.2f}")
