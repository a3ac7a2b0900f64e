"""Two tables about the same patients: pair them, fit, test the components and read the loadings."""

import numpy as np
import pandas as pd

import coview
from coview.evaluation.significance import significance

rng = np.random.default_rng(0)
patients = [f"P{number:03}" for number in range(240)]
inflammation = rng.normal(size=(240, 1))
genes = pd.DataFrame(rng.normal(size=(240, 500)), patients).add_prefix("gene")
genes.iloc[:, :6] += inflammation
proteins = pd.DataFrame(rng.normal(size=(240, 40)), patients).add_prefix("protein")
proteins.iloc[:, :4] += inflammation

# Exports rarely agree on the order of their rows, or on which rows they have.
genes, proteins = coview.align(genes, proteins.sample(230, random_state=0))

model = coview.LinearCCA(2, n_nonzero=(6, 4)).fit(genes, proteins)
test = significance(model, genes, proteins)
print("held-out correlations:", test.heldout.correlations.round(2), "p-values:", test.p_values)
for view, weights in zip((genes, proteins), model.weights_, strict=True):
    print("component 1 uses:", ", ".join(view.columns[weights[:, 0] != 0]))
