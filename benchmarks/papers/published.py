"""The figures that the papers print, for comparison."""

SETS = ("a3a", "ionosphere", "sonar", "wdbc", "airfoil", "power", "wine-red", "wine-white")
TABLE3 = {  # Xue and Wu: the mean accuracy or MSE on each of SETS
    "DNN": (0.806, 0.828, 0.783, 0.933, 0.080, 0.056, 0.662, 0.649),
    "DKL-LI": (0.818, 0.809, 0.658, 0.976, 0.078, 0.059, 0.629, 0.635),
    "DKL-GA": (0.816, 0.743, 0.605, 0.902, 0.117, 0.059, 0.623, 0.634),
    "DKL-SM": (0.819, 0.788, 0.652, 0.940, 0.144, 0.062, 0.651, 0.657),
    "SRFF": (0.802, 0.882, 0.818, 0.961, 0.076, 0.061, 0.631, 0.638),
    "DSKN": (0.818, 0.917, 0.819, 0.974, 0.063, 0.055, 0.652, 0.651),
    "BaKer-Net": (0.835, 0.934, 0.859, 0.983, 0.051, 0.046, 0.612, 0.622),
}
IMAGE_SETS = ("MNIST", "FashionMNIST", "CIFAR10")
TABLE4 = {  # Xue and Wu: the last and the best accuracy on each of IMAGE_SETS
    "DNN": ((0.989, 0.990), (0.889, 0.898), (0.590, 0.620)),
    "DKL-LI": ((0.980, 0.990), (0.895, 0.896), (0.627, 0.627)),
    "DKL-GA": ((0.983, 0.991), (0.830, 0.883), (0.558, 0.605)),
    "DKL-SM": ((0.985, 0.991), (0.871, 0.888), (0.510, 0.585)),
    "SRFF": ((0.988, 0.988), (0.882, 0.894), (0.529, 0.585)),
    "DSKN": ((0.989, 0.989), (0.888, 0.893), (0.549, 0.585)),
    "BaKer-Net": ((0.995, 0.995), (0.908, 0.911), (0.674, 0.675)),
}
TABLE1 = {  # Lewandowski: for the digit that is most ambiguous to one model, each model's mean and variance
    "DKL-BN": {"DKL-BN": (0.656, 0.225), "DKL": (0.732, 0.195)},
    "DKL": {"DKL-BN": (0.917, 0.075), "DKL": (0.494, 0.499)},
}
