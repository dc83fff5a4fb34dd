"""What `/metrics` shows. The names are vLLM's behind another prefix, so that its dashboards carry over."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from ds_ops.server.engine.messages import Load, Ready, Step

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)]


class Metrics:
    def __init__(self, ready: Ready) -> None:
        registry = self._registry = CollectorRegistry()
        self._load = Load()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"ds_ops:{name}", about, labels, registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"ds_ops:{name}_seconds", about, buckets=_SECONDS, registry=registry)

        for name, about, value in (
            ("num_requests_running", "Sequences in the engine's steps.", lambda: self._load.running),
            ("num_requests_waiting", "Sequences in the queue.", lambda: self._load.waiting),
            ("kv_cache_usage_perc", "The share of pages in use, 0 to 1.", lambda: self._load.used_pages / ready.pages),
        ):
            Gauge(f"ds_ops:{name}", about, registry=registry).set_function(value)
        self._prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have run.")
        self._new_tokens = counter("generation_tokens", "Tokens that were generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens that were sought in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens that were found there.")
        self._preemptions = counter("num_preemptions", "Sequences that were set back because the pool was full.")
        self._drafts = (  # in the order of `DraftCounts`
            counter("spec_decode_num_drafts", "Rounds in which a sequence had drafted tokens."),
            counter("spec_decode_num_draft_tokens", "Tokens that were drafted."),
            counter("spec_decode_num_accepted_tokens", "Drafted tokens that the model accepted."),
        )
        self._ends = counter("request_success", "Sequences that ran to their end.", "finished_reason")
        self.cancelled = counter("request_cancelled", "Sequences whose request ended before they did.")
        self.errors = counter("request_errors", "Requests that got an error.", "status")
        self._first_token = seconds("time_to_first_token", "From the tokenized request to a sequence's first token.")
        self.between_tokens = seconds("inter_token_latency", "Between two tokens of a sequence.")
        self._whole = seconds("e2e_request_latency", "From the tokenized request to a sequence's last token.")
        self._queue = seconds("request_queue_time", "A sequence's time in the queue.")
        ProcessCollector(registry=registry)
        ProcessCollector("engine", lambda: ready.pid, registry=registry)

    def count_step(self, step: Step) -> None:
        self._new_tokens.inc(len(step.tokens))
        self._preemptions.inc(step.load.preemptions - self._load.preemptions)
        if step.load.drafts != self._load.drafts:
            for counter, now, before in zip(self._drafts, step.load.drafts, self._load.drafts, strict=True):
                counter.inc(now - before)
        self._load = step.load
        for seconds in step.queue_seconds:
            self._queue.observe(seconds)

    def count_beginning(self, prompt_tokens: int, cached_tokens: int, seconds: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._queries.inc(prompt_tokens)
        self._hits.inc(cached_tokens)
        self._first_token.observe(seconds)

    def count_end(self, reason: str, seconds: float) -> None:
        self._ends.labels(reason).inc()
        self._whole.observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
