use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{
    Counter, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result,
};

/// Makes one node's metrics. Each carries the label `node`, so that nodes can share a process.
#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    node: String,
}

impl Metrics {
    pub fn new(registry: &Registry, node: &str) -> Self {
        Self { registry: registry.clone(), node: node.into() }
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    fn options(&self, name: &str, help: &str) -> Opts {
        Opts::new(name, help).namespace("trackyard").const_label("node", &self.node)
    }

    fn register<C: Collector + Clone + 'static>(&self, collector: C) -> Result<C> {
        self.registry.register(Box::new(collector.clone()))?;
        Ok(collector)
    }

    pub fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        self.register(IntCounter::with_opts(self.options(name, help))?)
    }

    /// For counts that are kept elsewhere: `refresh` brings them up to date before each scrape.
    pub fn scraped_counters(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
        refresh: impl Fn(&IntCounterVec) + Send + Sync + 'static,
    ) -> Result<()> {
        let counters = IntCounterVec::new(self.options(name, help), labels)?;
        self.registry.register(Box::new(Scraped { counters, refresh }))
    }

    pub fn seconds(&self, name: &str, help: &str) -> Result<Counter> {
        self.register(Counter::with_opts(self.options(name, help))?)
    }

    pub fn gauge(&self, name: &str, help: &str) -> Result<IntGauge> {
        self.register(IntGauge::with_opts(self.options(name, help))?)
    }

    /// From 50 µs, which a layer can take, to 26 s.
    pub fn durations(&self, name: &str, help: &str) -> Result<Histogram> {
        let buckets = prometheus::exponential_buckets(50e-6, 2.0, 20)?;
        let options = HistogramOpts::from(self.options(name, help)).buckets(buckets);
        self.register(Histogram::with_opts(options)?)
    }
}

struct Scraped<F> {
    counters: IntCounterVec,
    refresh: F,
}

impl<F: Fn(&IntCounterVec) + Send + Sync> Collector for Scraped<F> {
    fn desc(&self) -> Vec<&Desc> {
        self.counters.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        (self.refresh)(&self.counters);
        self.counters.collect()
    }
}
