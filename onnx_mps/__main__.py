from onnx_mps.tools.cli import main

main()
