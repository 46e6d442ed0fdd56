"""DICOM to images and back."""
