"""The torch.compile entry point and the FX importer."""
