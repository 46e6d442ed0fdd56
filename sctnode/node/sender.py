"""The storage SCU: a set of files over one association, with every status checked."""

from collections.abc import Sequence
from pathlib import Path

from pydicom.filereader import read_file_meta_info
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS, code_to_category

from sctnode.config.errors import SctError
from sctnode.config.settings import Destination
from sctnode.node.transport import NO_DELAY, keep_answers_for_sender

CONNECT_TIMEOUT_SECONDS = 10
ANSWER_TIMEOUT_SECONDS = 60


def send(files: Sequence[Path], calling_title: str, destination: Destination) -> str:
    """Store every file, or raise SctError. Return the destination's warnings, if any."""
    if not files:
        raise SctError("there are no files to send")
    association = _associate(files, calling_title, destination)
    warnings = set()
    try:
        for number, file in enumerate(files, start=1):
            place = f"instance {number} of {len(files)}"
            answer = association.send_c_store(file) if association.is_established else None
            if answer is None or "Status" not in answer:
                raise SctError(f"the association broke off at {place}")
            category = code_to_category(answer.Status)
            _, meaning = STORAGE_SERVICE_CLASS_STATUS.get(answer.Status, (None, "unknown"))
            if category == "Warning":  # the instance was stored all the same
                warnings.add(f"warning 0x{answer.Status:04X} ({meaning})")
            elif category != "Success":
                raise SctError(f"{place} was refused with 0x{answer.Status:04X} ({meaning})")
    except BaseException:
        association.abort()  # a release would tell the destination that the series is whole
        raise
    association.release()
    return "; ".join(sorted(warnings))


def _associate(files: Sequence[Path], calling_title: str, destination: Destination) -> Association:
    ae = AE(calling_title)
    ae.connection_timeout = CONNECT_TIMEOUT_SECONDS
    ae.dimse_timeout = ANSWER_TIMEOUT_SECONDS
    stored = {
        (m.MediaStorageSOPClassUID, m.TransferSyntaxUID) for m in map(read_file_meta_info, files)
    }
    plain = {(c, s) for c, _ in stored for s in (ImplicitVRLittleEndian, ExplicitVRLittleEndian)}
    for sop_class, syntax in sorted(stored | plain):
        ae.add_requested_context(sop_class, syntax)
    place = f"{destination.host} port {destination.port}"
    try:
        association = ae.associate(
            destination.host,
            destination.port,
            ae_title=destination.ae_title,
            evt_handlers=[NO_DELAY],
        )
    except OSError as error:
        raise SctError(f"cannot reach {place}: {error}") from error
    if association.is_rejected:
        raise SctError(f"{place} rejected the association; check both AE titles there")
    if not association.is_established:
        refused = association.rejected_contexts
        raise SctError(
            f"{place} " + ("does not take these images" if refused else "does not answer")
        )
    keep_answers_for_sender(association)
    return association
