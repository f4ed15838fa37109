"""Special functions, under the names of `torch.special`."""

from gradloom.tensor.conventions import publish as _publish
from gradloom.tensor.ops.elementary import erf, erfinv, exp2, expm1, log1p, logit, round, xlogy
from gradloom.tensor.ops.elementary import sigmoid as expit
from gradloom.tensor.ops.softmax import log_softmax, softmax
from gradloom.tensor.ops.special import (
    digamma,
    entr,
    erfc,
    erfcx,
    i0,
    i0e,
    i1,
    i1e,
    igamma,
    igammac,
    lgamma,
    log_ndtr,
    mvlgamma,
    ndtr,
    ndtri,
    polygamma,
    sinc,
    xlog1py,
    zeta,
)
from gradloom.tensor.ops.statistics import logsumexp

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2", "expit", "expm1", "gammainc",
    "gammaincc", "gammaln", "i0", "i0e", "i1", "i1e", "log1p", "log_ndtr", "log_softmax", "logit",
    "logsumexp", "modified_bessel_i0", "modified_bessel_i1", "multigammaln", "ndtr", "ndtri",
    "polygamma", "psi", "round", "sinc", "softmax", "xlog1py", "xlogy", "zeta",
]  # fmt: skip

gammaln, multigammaln, psi, gammainc, gammaincc = lgamma, mvlgamma, digamma, igamma, igammac
modified_bessel_i0, modified_bessel_i1 = i0, i1

_publish(globals())
