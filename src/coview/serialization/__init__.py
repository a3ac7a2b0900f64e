"""The model file and the ONNX graph, independent of any particular step, feature map or method."""
