"""Caffe's files, nets and solvers."""
