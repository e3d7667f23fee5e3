name: Report from a Mac
description: A wrong result, a crash or a slow model on the Apple GPU. A self-test that passes is welcome too.
labels: [mac]
body:
  - type: textarea
    id: selftest
    attributes:
      label: Self-test report
      description: >-
        Run `onnx-mps selftest --json > selftest.json` and drag the file here. It holds your chip, system and package
        versions and the result of each check, and no names or paths. If the command does not start, paste its error
        and the output of `onnx-mps --version`.
    validations:
      required: true
  - type: textarea
    id: problem
    attributes:
      label: What happened
      description: What you ran, what you expected, and the whole error message if there was one.
  - type: textarea
    id: model
    attributes:
      label: The model
      description: >-
        A link to the file if it is public, and the output of `onnx-mps check MODEL`, which names the node where the
        result parts from onnxruntime's. That output holds the model's own names, so read it before you paste it.
