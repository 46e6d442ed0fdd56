"""The DICOM service: receiver, job store, scheduler and sender."""
