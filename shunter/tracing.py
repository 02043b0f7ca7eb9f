"""OpenTelemetry traces, if that is installed and in use. A task carries its trace in SQL, as a `traceparent`.

Spans hold ids, models and figures, and never a prompt or a reply.
"""

import contextlib
import os
import sys
import time
from typing import Any

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def configure() -> None:
    """Set up OTLP export for the command line. A program that embeds Shunter sets up OpenTelemetry itself."""
    if not any(map(os.environ.get, _ENDPOINTS)) or os.environ.get("OTEL_SDK_DISABLED") == "true" or _provider():
        return
    with contextlib.suppress(ImportError):
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        service = os.environ.get("OTEL_SERVICE_NAME", "shunter")
        provider = TracerProvider(resource=Resource.create({"service.name": service}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)


def flush() -> None:
    if provider := _provider():
        provider.force_flush(3000)


def record(name: str, parent: str | None, seconds: float, error: str | None = None, **attributes: Any) -> str | None:
    """Record a span that has just ended, and return its `traceparent`. With no parent, it joins the caller's trace."""
    if not (provider := _provider()):
        return parent
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, carrier = TraceContextTextMapPropagator(), dict[str, str]()
    span = provider.get_tracer("shunter").start_span(
        name,
        context=propagator.extract({"traceparent": parent}) if parent else None,
        attributes={f"shunter.{key}": value for key, value in attributes.items() if value is not None},
        start_time=time.time_ns() - int(seconds * 1e9),
    )
    if error:
        span.set_status(trace.StatusCode.ERROR, error)
    span.end()
    propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent")


def _provider() -> Any:
    """Return the tracer provider, or None if the SDK has not been set up. Tracing then costs nothing."""
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    provider = sys.modules["opentelemetry.trace"].get_tracer_provider()
    return provider if hasattr(provider, "force_flush") else None
