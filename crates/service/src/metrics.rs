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

    /// With a series for each of the label's values, from the start.
    pub fn counters(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: &[&str],
    ) -> Result<IntCounterVec> {
        let counters = IntCounterVec::new(self.options(name, help), &[label])?;
        values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
        self.register(counters)
    }

    /// For counts that are kept elsewhere: `read` gives each series' labels and value at a scrape.
    pub fn scraped_counters<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
        read: impl Fn() -> Vec<([usize; N], u64)> + Send + Sync + 'static,
    ) -> Result<()> {
        let options = self.options(name, help);
        let description = IntCounterVec::new(options.clone(), &labels)?;
        // Not through that vector, which would take the labels (1, 10) and (11, 0) for one series.
        let series = move |(values, count): ([usize; N], u64)| {
            let labelled = labels.iter().zip(values);
            let options =
                labelled.fold(options.clone(), |o, (l, v)| o.const_label(*l, v.to_string()));
            IntCounter::with_opts(options).inspect(|counter| counter.inc_by(count))
        };
        let counters = move || read().into_iter().flat_map(&series).collect();
        self.registry.register(Box::new(Scraped { description, counters }))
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
    description: IntCounterVec,
    counters: F,
}

impl<F: Fn() -> Vec<IntCounter> + Send + Sync> Collector for Scraped<F> {
    fn desc(&self) -> Vec<&Desc> {
        self.description.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        (self.counters)().iter().flat_map(Collector::collect).collect()
    }
}
