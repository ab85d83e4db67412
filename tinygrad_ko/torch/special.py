"""`torch.special`: the functions of `tk.special`, under PyTorch's names and with its dtypes."""

from tinygrad_ko import ops, torch_ops
from tinygrad_ko.torch_ops.pointwise import binary, unary

digamma = psi = torch_ops.digamma
erf, erfc, erfinv = torch_ops.erf, torch_ops.erfc, torch_ops.erfinv
exp2, expm1, log1p = torch_ops.exp2, torch_ops.expm1, torch_ops.log1p
expit, logit, sinc, xlogy = torch_ops.sigmoid, torch_ops.logit, torch_ops.sinc, torch_ops.xlogy
gammaln, multigammaln, polygamma = torch_ops.lgamma, torch_ops.mvlgamma, torch_ops.polygamma
log_softmax, logsumexp, softmax = torch_ops.log_softmax, torch_ops.logsumexp, torch_ops.softmax
entr, erfcx, i0, i0e, i1, i1e, log_ndtr, ndtr, ndtri = (
    unary(name, to_float=True, source=ops.special)
    for name in ("entr", "erfcx", "i0", "i0e", "i1", "i1e", "log_ndtr", "ndtr", "ndtri")
)
xlog1py = binary("xlog1py", to_float=True, source=ops.special)
