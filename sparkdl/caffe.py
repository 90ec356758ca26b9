"""`import sparkdl.caffe` makes `import caffe` give what a Python layer needs of pycaffe."""

from sparkdl.models.caffe.net.pycaffe import offer

offer()
