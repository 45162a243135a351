//! Connects to the servers of a job. The other commands use them only through traits.

use std::num::NonZeroU32;
use std::sync::Arc;

use crate::engine::invalidation::gate::Gate;
use crate::engine::invalidation::outbox::{Cache, InvalidationTargets};
use crate::error::Result;
use crate::index::IndexReader;
use crate::index::elasticsearch::Elasticsearch;
use crate::job::Job;
use crate::kv::KeyValueStore;
use crate::kv::config::RedisConfig;
use crate::kv::redis::Redis;
use crate::model::records::AliasTopology;
use crate::net::rate_limit::RateLimiter;
use crate::reconcile::compare::comparison::Comparison;
use crate::source::context::SourceContext;
use crate::source::rate_limited::RateLimitedSource;
use crate::source::{Source, SourceCapabilities};
use crate::util::cancellation::Cancellation;

pub struct Connections {
    pub source: Box<dyn Source>,
    pub index: Elasticsearch,
    pub comparison: Arc<Comparison>,
}

impl Connections {
    pub async fn connect(job: &Job, cancellation: &Cancellation) -> Result<Self> {
        let connect_index =
            async { Ok(Elasticsearch::connect(&job.index).await?.with_document(&job.document)) };
        let (source, index) = futures::try_join!(connect_source(job, cancellation), connect_index)?;
        let comparison = job.build_comparison(source.capabilities(), index.topology(), cancellation)?;
        Ok(Self { source, index, comparison: comparison.into() })
    }

    /// Limits the source and the index separately to `rate` documents per second. A source may have its own default.
    pub(super) fn with_rate_limit(mut self, job: &Job, rate: Option<NonZeroU32>) -> Self {
        if let Some(rate_limiter) = job.source.get_rate_limit(rate).map(RateLimiter::new) {
            self.source = Box::new(RateLimitedSource { source: self.source, rate_limiter });
        }
        Self { index: self.index.with_rate_limiter(rate.map(RateLimiter::new).unwrap_or_default()), ..self }
    }
}

pub async fn connect_source(job: &Job, cancellation: &Cancellation) -> Result<Box<dyn Source>> {
    let build_comparison = |capabilities: &SourceCapabilities| {
        job.build_comparison(capabilities, &AliasTopology::default(), cancellation)
    };
    let context = SourceContext {
        job: job.to_source_settings(),
        index_connector: Arc::new(job.index.clone()),
        build_comparison: &build_comparison,
    };
    job.source.connect(&context).await
}

pub async fn connect_key_value_store(config: RedisConfig<'_>) -> Result<Arc<dyn KeyValueStore>> {
    Ok(Arc::new(Redis::connect(config).await?))
}

/// Creates the clients for `[gate]` and `[cache]`. It succeeds even if their servers are down.
pub async fn connect_invalidation_targets(job: &Job) -> Result<InvalidationTargets> {
    let mut targets = InvalidationTargets::default();
    if let Some(gate) = &job.gate {
        let store = connect_key_value_store(gate.redis_config()).await?;
        targets.gate = Some(Gate { store, key: gate.parse_template(&job.document)?, ttl: gate.ttl });
    }
    if let Some(cache) = &job.cache {
        targets.cache = Some(Cache {
            store: connect_key_value_store(cache.redis_config()).await?,
            keys: cache.parse_templates(&job.document)?,
            rate_limiter: NonZeroU32::new(cache.rate).map(RateLimiter::new).unwrap_or_default(),
            delay: cache.delay,
            stream: cache.stream.clone().map(|stream| (stream, cache.stream_length)),
        });
    }
    Ok(targets)
}
