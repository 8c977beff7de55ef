"""Convert between Flower's records and the protocol's types."""

from flwr.app import ArrayRecord, MetricRecord, RecordDict

from fedevent.errors import FedEventError
from fedevent.federation.protocol import ClientMetadata, Payload, Upload


def encode_payload(payload: Payload) -> ArrayRecord:
    return ArrayRecord(dict(payload))


def decode_payload(arrays: ArrayRecord, source: str) -> Payload:
    """Return the tensors, with floats as float32: some Flower strategies return float64."""
    try:
        tensors = arrays.to_torch_state_dict()
    except (TypeError, ValueError, EOFError) as error:
        raise FedEventError(f"The arrays from {source} are not numeric.") from error
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def encode_upload(upload: Upload) -> RecordDict:
    metrics = MetricRecord({"num-examples": upload.example_count, "num-events": upload.event_count})
    return RecordDict({"arrays": encode_payload(upload.payload), "metrics": metrics})


def decode_upload(content: RecordDict, source: str) -> Upload:
    return Upload(
        decode_payload(content.array_records.get("arrays", ArrayRecord()), source),
        _get_count_metric(content, "num-examples", source),
        _get_count_metric(content, "num-events", source),
    )


def decode_metadata(content: RecordDict, source: str) -> ClientMetadata:
    names = (str(field.alias) for field in ClientMetadata.model_fields.values())
    return ClientMetadata.model_validate(
        {name: _get_count_metric(content, name, source) for name in names}
    )


def _get_count_metric(content: RecordDict, name: str, source: str) -> int:
    value = content.metric_records.get("metrics", MetricRecord()).get(name)
    if not isinstance(value, int) or value < 0:
        raise FedEventError(
            f"Metric {name!r} from {source} must be a non-negative integer, got {value!r:.50}."
        )
    return value
