from onnx_mps.cli import main

main()
