"""What is particular to training a Caffe net."""
