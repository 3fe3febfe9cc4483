"""The fields by which data sets mark a record or a turn as not to be trained on."""

from collections.abc import Mapping

from charm_models.data.documents import Diagnostics

# A field and the truth value with which it says so.
NOT_TRAINED = {
    **dict.fromkeys(("train", "training", "trainable", "weight", "loss_weight", "loss"), False),
    **dict.fromkeys(("loss_mask", "step_loss_mask"), False),
    "masked": True,
}
BAD_ANSWER = {
    **dict.fromkeys(("label", "kto_tag", "desirable", "correct", "is_correct", "chosen"), False),
    **dict.fromkeys(("rejected", "is_rejected"), True),
}
PARTLY_TRAINED = ("train_detail", "training_detail")
NAMES = (*NOT_TRAINED, *BAD_ANSWER, *PARTLY_TRAINED)
TRUTH = {
    **dict.fromkeys(("true", "1", "1.0", "good", "desirable", "chosen", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "bad", "undesirable", "rejected", "incorrect"), False),
}


def excluding_field(
    fields: Mapping[str, object], place: str, diagnostics: Diagnostics
) -> str | None:
    """The name of the field that keeps this answer out of the loss, if there is one."""
    for name in filter(fields.__contains__, NAMES):
        if (value := fields[name]) in (None, "", []):
            continue
        if name not in BAD_ANSWER and isinstance(value, list | dict):
            raise ValueError(
                f"{name!r} marks parts of an answer, which is not supported; mark whole turns with"
                ' "weight": 0, or give input_ids and labels'
            )
        word = str(value).strip().lower()
        if name == "label" and word in ("0", "0.0", "-1"):
            raise ValueError(
                f"'label' is {word}, which may be a class or mark a bad answer; write false to skip"
                " the answer, or rename the field to train on it"
            )
        truth = TRUTH.get(word, None if name == "label" else {"yes": True, "no": False}.get(word))
        if name.endswith("weight") and truth is None:
            if word.startswith("-"):
                return name
            diagnostics.warn(f"a {name!r} other than 0 is taken as 1", place)
        elif truth is not None and truth == (NOT_TRAINED | BAD_ANSWER).get(name):
            return name
    return None
