"""Sending a model's tasks through its provider's batch API. A parcel's life is in `shipment.py`."""
