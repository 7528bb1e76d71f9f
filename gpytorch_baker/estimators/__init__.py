"""scikit-learn estimators with calibrated uncertainty and nothing to tune.

``X`` may be a pandas or polars frame, with text, dates and missing values. Columns and targets may have any scale. Each
estimator takes these keyword arguments beside its own:

:kl_weight: The factor on the KL of the BaKer frequencies, as for a kernel. ``"auto"`` lowers it while that improves
    the loss on validation rows. Below 1, the posterior is tempered.
:learning_rate, batch_size: None leaves them to the model.
:max_steps: The most steps for each KL weight, and for the last stage. Without it, the model chooses.
:num_draws: How many draws a prediction averages. On the neighbour route, None uses the medians of the weights.
:device: Where to train and predict.
:verbose: Show a progress bar.
:random_state: An integer makes the fit repeatable. torch's global generator is left as it was.
:repeated_rows: With ``"observations"``, each of several equal rows counts, and ``sample_weight`` holds counts. With
    ``"copies"`` only their ratios count. ``"auto"`` takes weights as ratios, and equal rows as observations, except in
    a regression where most distinct rows, and at least 25, share their input with no other. On fewer than 25 rows it
    takes whole weights as counts.
:class_weight: For classifiers, ``"balanced"`` or a dictionary. The probabilities are then those of the weighted data.

After ``fit`` it has these attributes:

:model\\_: The fitted GPyTorch model or network. It takes ``model_inputs(X)``, and a regressor's gives
    ``(y - y_center_) / y_scale_``.
:route\\_: ``"dense"``, ``"neighbors"``, ``"streaming"`` or ``"variational"``.
:kl_weight\\_, kl_weight_scores\\_: The KL weight, and the held-out loss of each that was tried.
:n_iter\\_, loss_curve\\_: The number of steps, and the mean loss of each twenty.
:noise\\_: For regressors, the noise variance in the units of ``y`` squared. If it differs from place to place,
    this is its mean over the training rows. If ``likelihood`` is log-normal or ``takes_log_``, it is that of log y.
:takes_log\\_: For regressors, whether the fit chose to model a series as log y.
:likelihood\\_: For regressors, the fitted likelihood if the noise is not Gaussian, and then ``noise_`` is None.
"""

from .dklbn import DKLBNClassifier, DKLBNRegressor
from .gp import BaKerGPClassifier, BaKerGPRegressor
from .net import BaKerNetClassifier, BaKerNetRegressor

__all__ = [
    "BaKerGPClassifier",
    "BaKerGPRegressor",
    "BaKerNetClassifier",
    "BaKerNetRegressor",
    "DKLBNClassifier",
    "DKLBNRegressor",
]
