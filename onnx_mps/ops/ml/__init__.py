"""The ai.onnx.ml domain, which the converters of scikit-learn, LightGBM and XGBoost write.

Its specification leaves much open, above all for two classes. Converters test their files with onnxruntime, so its
reading is followed there.
"""
