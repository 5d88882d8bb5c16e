//! Names, labels and registers a node's Prometheus metrics, without serving them.
//!
//! [`Metrics`] is the only type, and the place to start. The HTTP route is in `trackyard-service`,
//! so the engine can count without depending on a server.

use prometheus::core::{Collector, Desc, Describer};
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{
    Counter, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, Result,
};
use trackyard_privacy::Privacy;

/// Makes one node's metrics. Each carries the label `node`, so that nodes can share a process.
#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    labels: Vec<(&'static str, String)>,
    /// A prefix under which each metric appears a second time.
    second_prefix: Option<&'static str>,
    /// Models with more shards than this get one total in place of a series per shard.
    pub shard_series: usize,
    privacy: Privacy,
}

/// A series' label values, and its sample.
pub type Series<const N: usize> = ([String; N], f64);

impl Metrics {
    pub const SHARD_SERIES: usize = 2048;

    pub fn new(registry: &Registry, node: &str) -> Self {
        Self {
            registry: registry.clone(),
            labels: vec![("node", node.into())],
            second_prefix: None,
            shard_series: Self::SHARD_SERIES,
            privacy: Privacy::Plain,
        }
    }

    /// Makes metrics that no registry shows, for an engine that runs outside a node.
    pub fn unregistered() -> Self {
        Self::new(&Registry::new(), "")
    }

    pub fn with_privacy(self, privacy: Privacy) -> Self {
        Self { privacy, ..self }
    }

    pub fn privacy(&self) -> Privacy {
        self.privacy
    }

    pub fn labelled(mut self, label: &'static str, value: &str) -> Self {
        self.labels.push((label, value.into()));
        self
    }

    pub fn with_second_prefix(self, second_prefix: Option<&'static str>) -> Self {
        Self { second_prefix, ..self }
    }

    /// Returns the maker of series that follow a request's choice of experts. A private node
    /// does not show them.
    pub fn exact(&self) -> Self {
        let registry =
            if self.privacy.shows_exact_counts() { self.registry.clone() } else { Registry::new() };
        Self { registry, ..self.clone() }
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    fn options(&self, name: &str, help: &str) -> Opts {
        let labels = self.labels.iter().map(|(label, value)| (label.to_string(), value.clone()));
        Opts::new(name, help).namespace("trackyard").const_labels(labels.collect())
    }

    fn register<C: Collector + Clone + 'static>(&self, name: &str, collector: C) -> Result<C> {
        self.registry.register(Box::new(collector.clone()))?;
        self.alias(name, collector.clone())?;
        Ok(collector)
    }

    /// Shows a metric as `name` behind the second prefix, if there is one.
    pub fn alias(&self, name: &str, metric: impl Collector + 'static) -> Result<()> {
        let Some(prefix) = self.second_prefix else { return Ok(()) };
        let name = format!("{prefix}{name}");
        let description = self
            .options(&name, "Another name for one of the trackyard_ metrics")
            .namespace("")
            .describe()?;
        let collect = move || {
            let mut families = metric.collect();
            families.iter_mut().for_each(|family| family.set_name(name.clone()));
            families
        };
        self.registry.register(Box::new(Scraped { description, collect }))
    }

    pub fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        self.register(name, IntCounter::with_opts(self.options(name, help))?)
    }

    /// Makes a counter for each of the label's values at once, so that `rate` sees the first
    /// increase.
    pub fn counters(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: &[&str],
    ) -> Result<IntCounterVec> {
        let counters = self.open_counters(name, help, &[label])?;
        values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
        Ok(counters)
    }

    /// Makes counters whose label values are not known in advance.
    ///
    /// The library joins a series' label values without a separator, so (1, 10) and (11, 0) would
    /// be one series.
    pub fn open_counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        self.register(name, IntCounterVec::new(self.options(name, help), labels)?)
    }

    pub fn seconds(&self, name: &str, help: &str) -> Result<Counter> {
        self.register(name, Counter::with_opts(self.options(name, help))?)
    }

    pub fn gauge(&self, name: &str, help: &str) -> Result<IntGauge> {
        self.register(name, IntGauge::with_opts(self.options(name, help))?)
    }

    pub fn fraction(&self, name: &str, help: &str) -> Result<prometheus::Gauge> {
        self.register(name, prometheus::Gauge::with_opts(self.options(name, help))?)
    }

    pub fn histogram(&self, name: &str, help: &str, buckets: Vec<f64>) -> Result<Histogram> {
        let options = HistogramOpts::from(self.options(name, help)).buckets(buckets);
        self.register(name, Histogram::with_opts(options)?)
    }

    pub fn durations(&self, name: &str, help: &str) -> Result<Histogram> {
        self.histogram(name, help, duration_buckets()?)
    }

    /// Makes a histogram of durations for each of the label's values.
    pub fn durations_by<const N: usize>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: [&str; N],
    ) -> Result<[Histogram; N]> {
        let options = HistogramOpts::from(self.options(name, help)).buckets(duration_buckets()?);
        let all = self.register(name, HistogramVec::new(options, &[label])?)?;
        Ok(values.map(|value| all.with_label_values(&[value])))
    }

    /// Exports values that are kept elsewhere, by reading them at each scrape. The metric is a
    /// counter if its name ends in `_total`, and otherwise a gauge.
    pub fn scraped<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
        read: impl Fn() -> Vec<Series<N>> + Send + Sync + 'static,
    ) -> Result<()> {
        let options = self.options(name, help).variable_labels(labels.map(String::from).into());
        let description = options.describe()?;
        let fixed = self.labels.clone();
        let is_counter = name.ends_with("_total");
        let collect = move || {
            let series = read().into_iter().map(|(values, value)| {
                sample(
                    fixed.iter().cloned().chain(labels.into_iter().zip(values)),
                    value,
                    is_counter,
                )
            });
            let mut family = MetricFamily::default();
            family.set_name(options.fq_name());
            family.set_help(options.help.clone());
            family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
            family.set_metric(series.collect());
            vec![family]
        };
        self.registry.register(Box::new(Scraped { description, collect }))
    }

    /// Exports one series as [`Metrics::scraped`] does. It is absent while `read` returns `None`.
    pub fn scraped_value(
        &self,
        name: &str,
        help: &str,
        read: impl Fn() -> Option<f64> + Send + Sync + 'static,
    ) -> Result<()> {
        self.scraped(name, help, [], move || Vec::from_iter(read().map(|value| ([], value))))
    }
}

/// Returns buckets that range from 50 µs, which a layer can take, to 26 s.
fn duration_buckets() -> Result<Vec<f64>> {
    prometheus::exponential_buckets(50e-6, 2.0, 20)
}

fn sample(
    labels: impl Iterator<Item = (&'static str, String)>,
    value: f64,
    is_counter: bool,
) -> Metric {
    let pairs = labels.map(|(name, value)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    });
    let mut metric = Metric::from_label(pairs.collect());
    if is_counter {
        let mut counter = proto::Counter::default();
        counter.set_value(value);
        metric.set_counter(counter);
    } else {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        metric.set_gauge(gauge);
    }
    metric
}

/// A collector that calls `collect` at each scrape.
struct Scraped<F> {
    description: Desc,
    collect: F,
}

impl<F: Fn() -> Vec<MetricFamily> + Send + Sync> Collector for Scraped<F> {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.description]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        (self.collect)()
    }
}
