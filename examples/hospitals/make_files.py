"""Writes three hospitals' tables, each saved its own way, and one of new patients.

    python examples/hospitals/make_files.py [FOLDER]

The rows are the Wisconsin diagnostic breast cancer data (Wolberg, Street and Mangasarian, 1995),
which comes with scikit-learn. The patient numbers and the split into hospitals are made up.
"""

import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
folder.mkdir(parents=True, exist_ok=True)
cancer = load_breast_cancer(as_frame=True)
table = cancer.data.iloc[:, :10].assign(diagnosis=cancer.target_names[cancer.target])
table = table.sample(frac=1, random_state=0)
table.insert(0, "patient", [f"P-{number:04}" for number in range(len(table))])
north, south, west, new = table[:220], table[220:400], table[400:559].copy(), table[559:]

north.to_csv(folder / "north.csv", index=False)

# As a German spreadsheet saves it, with the columns in another order and a title.
with (folder / "south.csv").open("w", encoding="cp1252", newline="") as file:
    file.write("Klinikum Süd, Zytologie\r\n\r\n")
    south[south.columns[::-1]].to_csv(
        file, sep=";", decimal=",", index=False, lineterminator="\r\n"
    )

# Tabs, UTF-16, capitals, and some measurements missing.
west["diagnosis"] = west["diagnosis"].str.upper()
west.loc[west.index[::15], "mean texture"] = None
west.rename(columns=str.title).to_csv(
    folder / "west.csv", sep="\t", encoding="utf-16", na_rep="n/a", index=False
)

new.drop(columns="diagnosis").to_csv(folder / "new-patients.csv", index=False)
