"""Writes forest.onnx, and scikit-learn's own answers for it. Run it with scikit-learn and skl2onnx installed.

The files are kept because those packages are large, and transformers would import them in every test.
They were made with scikit-learn 1.9.1 and skl2onnx 1.20.0, from synthetic data.
"""

from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

x, y = make_classification(432, 12, n_informative=8, n_classes=3, random_state=0)
x = x.astype(np.float32)
forest = make_pipeline(StandardScaler(), RandomForestClassifier(30, max_depth=6, random_state=0))
forest.fit(x[32:], y[32:])
folder = Path(__file__).parent
(folder / "forest.onnx").write_bytes(to_onnx(forest, x[:1]).SerializeToString())
np.savez(folder / "forest.npz", X=x[:32], labels=forest.predict(x[:32]), shares=forest.predict_proba(x[:32]))
