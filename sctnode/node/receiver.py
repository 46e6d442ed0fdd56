"""The storage SCP. It answers Success only once an instance is on the disk and in the queue."""

import hashlib
import logging
import sqlite3
from pathlib import Path

from pydicom import uid
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from sctnode.config.errors import SctError
from sctnode.config.settings import Settings
from sctnode.dicom_io.staging import staged
from sctnode.node.store import Store
from sctnode.node.transport import NO_DELAY

log = logging.getLogger(__name__)

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
CALLING_TITLE_UNKNOWN, CALLED_TITLE_UNKNOWN = 0x03, 0x07
MAX_ASSOCIATIONS = 32
# The first that a sender offers is taken. Explicit VR keeps private elements readable, and
# a sender that can do without compression is never asked to compress, perhaps with loss.
_PREFERRED = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian]
_PREFERRED += [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless]


class Receiver:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._ae = AE(settings.node.ae_title)
        self._ae.maximum_associations = MAX_ASSOCIATIONS
        self._ae.maximum_pdu_size = 2**20
        self._ae.add_supported_context(Verification)
        # A PACS pushes whole studies, and may give up on all of one if a class is refused.
        syntaxes = list(dict.fromkeys([*_PREFERRED, *ALL_TRANSFER_SYNTAXES]))
        for context in AllStoragePresentationContexts:
            self._ae.add_supported_context(str(context.abstract_syntax), syntaxes)

    def start(self) -> None:
        host, port = str(self._settings.node.host), self._settings.node.port
        handlers: list[evt.EventHandlerType] = [
            NO_DELAY,
            (evt.EVT_REQUESTED, self._admit),
            (evt.EVT_C_STORE, self._receive),
        ]
        try:
            self._ae.start_server((host, port), block=False, evt_handlers=handlers)
        except OSError as error:
            raise SctError(
                f"cannot listen on {host} port {port}: {error.strerror}; "
                "free the port, or change node.port or node.host"
            ) from error

    def stop(self) -> None:
        self._ae.shutdown()

    def _admit(self, event: evt.Event) -> None:
        caller = event.assoc.requestor
        request = caller.primitive
        assert request is not None
        if not any(
            source.ae_title == request.calling_ae_title.strip()
            and (source.address is None or str(source.address) == caller.address)
            for source in self._settings.sources
        ):
            cause, code = "it is not among the sources", CALLING_TITLE_UNKNOWN
        elif request.called_ae_title.strip() != self._settings.node.ae_title:
            cause, code = f"it called {request.called_ae_title!r}", CALLED_TITLE_UNKNOWN
        else:
            return
        log.warning("refused %r at %s: %s", request.calling_ae_title, caller.address, cause)
        event.assoc.acse.send_reject(0x01, 0x01, code)  # permanent, by the service user
        event.assoc.kill()

    def _receive(self, event: evt.Event) -> int:
        source = event.assoc.requestor.ae_title
        try:
            study_uid = str(event.dataset.StudyInstanceUID or "")
            patient_id = str(event.dataset.get("PatientID", ""))
        except Exception:  # a parser meets damage with any kind of error
            study_uid = ""
        if not study_uid:
            log.warning("refused an instance from %r: it has no readable study UID", source)
            return CANNOT_UNDERSTAND
        content = event.encoded_dataset()
        # Named by hashes: no value from the network becomes a path, and nothing is overwritten.
        file = Path("received", _name(study_uid.encode()), f"{_name(content)}.dcm")
        try:
            with staged(self._store.data_dir / file) as draft:
                draft.write_bytes(content)
            self._store.add_instance(study_uid, patient_id, source, str(file))
        except (OSError, sqlite3.Error) as error:
            log.error("could not store an instance from %r: %s", source, error)
            return OUT_OF_RESOURCES
        return SUCCESS


def _name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
