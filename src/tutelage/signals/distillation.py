"""The loss that OPD and SDPO share."""

from torch import Tensor

from tutelage.losses.divergence import coarsen, divergence, sampled_divergence
from tutelage.losses.policy import ratio
from tutelage.signals.options import DistillationOptions
from tutelage.signals.tokens import Tokens


def distil(options: DistillationOptions, tokens: Tokens) -> Tensor:
    """The divergence from the teacher at each token, which is also logged."""
    if options.sampled_token:
        values = sampled_divergence(tokens.teacher.logprobs - tokens.student.logprobs, tokens.logprobs, options.alpha)
    else:
        student, teacher = tokens.student.distribution, tokens.teacher.distribution
        if options.top_k is not None and options.top_k < student.shape[1]:
            ids = (student.detach() if options.top_k_of == "student" else teacher).topk(options.top_k).indices
            student, teacher = (coarsen(side, ids, tail=options.tail) for side in (student, teacher))
        values = divergence(student, teacher, options.alpha)
    tokens.log("divergence", values)
    tokens.mark("teacher_logprobs", tokens.teacher.logprobs)
    tokens.mark("push", tokens.teacher.logprobs - tokens.student.logprobs)
    return values


def importance(options: DistillationOptions, tokens: Tokens) -> Tensor:
    """sg(min(r, importance_clip)), which is 1 until the weights change."""
    r = ratio(tokens.log_ratio.detach())
    return r if options.importance_clip is None else r.clamp(max=options.importance_clip)
