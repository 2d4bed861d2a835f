"""The figures that the paper prints, in percent.

They are for the published labels at 10 events, on days 8-10, as the mean of five runs. From
"Augmented Bilinear Network for Incremental Multi-Stock Time-Series Classification".
"""

# Tables 2 and 3: the F1 of stocks 1 to 5, then their average.
SETUP_1_F1 = {
    "TABL": (62.08, 69.43, 70.03, 66.41, 63.39, 66.27),
    "TABL-base": (63.98, 70.31, 68.25, 67.74, 57.81, 65.62),
    "TABL-fine-tune": (64.94, 69.91, 69.04, 70.20, 66.16, 68.05),
    "aTABL-IS1": (65.28, 70.98, 70.58, 71.48, 67.18, 69.10),
    "aTABL-IS2": (65.28, 71.11, 70.02, 71.32, 66.47, 68.84),
    "CNN": (52.45, 67.96, 67.67, 68.16, 56.19, 63.19),
    "CNN-base": (50.78, 67.76, 67.77, 66.06, 56.06, 62.24),
    "CNN-fine-tune": (54.52, 68.86, 60.97, 67.86, 52.69, 61.3),
    "aCNN": (54.77, 69.01, 67.55, 70.13, 56.69, 63.6),
}

# Table 4: stocks 1 to 5.
WIN_RATE = (74.6, 85.5, 79.8, 82.3, 64.6)

# Tables 5 and 6: F1 and stored parameters. They call the bases "TABL" and "CNN".
SETUP_2 = {
    "TABL-base": (67.33, 17_914),
    "TABL-fine-tune": (68.77, 53_742),
    "aTABL-IS1": (69.73, 26_476),
    "aTABL-IS2": (70.00, 25_636),
    "CNN-base": (62.36, 17_091),
    "CNN-fine-tune": (63.89, 51_273),
    "aCNN": (62.94, 30_427),
}

# Tables 7 and 8.
ONLINE_F1 = {
    "TABL-base": 65.58,
    "TABL-fine-tune": 67.13,
    "aTABL-IS1": 68.68,
    "aTABL-IS2": 69.92,
    "CNN-base": 64.13,
    "CNN-fine-tune": 64.69,
    "aCNN": 64.93,
}
