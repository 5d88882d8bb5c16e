//! Estimates with their 95% confidence intervals.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// The 97.5% quantile of the standard normal distribution.
const Z: f64 = 1.959_964;

#[derive(Clone, Copy, Serialize)]
pub struct Estimate {
    pub value: f64,
    /// The 95% confidence interval, or `None` if there are too few samples.
    pub interval: Option<[f64; 2]>,
}

impl Estimate {
    /// Estimates the mean of independent samples, by Student's t.
    pub(crate) fn mean(samples: &[f64]) -> Self {
        let count = samples.len() as f64;
        let value = samples.iter().sum::<f64>() / count;
        let variance = samples.iter().map(|it| (it - value).powi(2)).sum::<f64>() / (count - 1.0);
        let t = StudentsT::new(0.0, 1.0, count - 1.0).ok().map(|it| it.inverse_cdf(0.975));
        let half = t.map(|t| t * (variance / count).sqrt());
        Self { value, interval: half.map(|half| [value - half, value + half]) }
    }

    /// Estimates a proportion, with Wilson's interval.
    pub(crate) fn proportion(hits: usize, count: usize) -> Self {
        let (value, count) = (hits as f64 / count as f64, count as f64);
        let centre = value + Z * Z / (2.0 * count);
        let spread = value * (1.0 - value) + Z * Z / (4.0 * count);
        let ends = [-Z, Z].map(|z| (centre + z * (spread / count).sqrt()) / (1.0 + Z * Z / count));
        Self { value, interval: Some(ends) }.map(|share| share.clamp(0.0, 1.0))
    }

    /// Estimates the difference of two proportions on the same problems, with the interval of
    /// Agresti and Min.
    pub(crate) fn paired(wins: usize, losses: usize, count: usize) -> Self {
        let gain = wins as f64 - losses as f64;
        let discordant = (wins + losses + 1) as f64;
        let adjusted_count = count as f64 + 2.0;
        let ends = [-Z, Z].map(|z| {
            (gain + z * (discordant - gain * gain / adjusted_count).sqrt()) / adjusted_count
        });
        Self { value: gain / count as f64, interval: Some(ends) }.map(|it| it.clamp(-1.0, 1.0))
    }

    /// Estimates the mean of samples that are each a proportion. The samples may all be equal by
    /// chance, so the interval is never narrower than if all `count` trials were independent.
    pub(crate) fn mean_proportion(samples: &[f64], count: usize) -> Self {
        let Self { value, interval } = Self::mean(samples).map(|it| it.clamp(0.0, 1.0));
        let both =
            interval.zip(Self::proportion((value * count as f64).round() as usize, count).interval);
        Self { value, interval: both.map(|(a, b)| [a[0].min(b[0]), a[1].max(b[1])]) }
    }

    /// Applies `change`, which must keep the order of values, to the value and the interval.
    pub(crate) fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { value: change(self.value), interval: self.interval.map(|ends| ends.map(&change)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_the_published_ones() {
        let ends = |it: Estimate| it.interval.map(|ends| ends.map(|end| (end * 1e4).round()));
        // The expected values are from Newcombe 1998, table II.
        assert_eq!(ends(Estimate::proportion(81, 263)), Some([2553.0, 3662.0]));
        assert_eq!(ends(Estimate::proportion(0, 20)), Some([0.0, 1611.0]));
        assert_eq!(ends(Estimate::mean_proportion(&[0.0; 2], 20)), Some([0.0, 1611.0]));
        // With two degrees of freedom, t is 4.3027.
        assert_eq!(ends(Estimate::mean(&[1.0, 2.0, 3.0])), Some([-4841.0, 44841.0]));
        assert_eq!(ends(Estimate::mean(&[1.0])), None);
        assert_eq!(ends(Estimate::paired(16, 8, 86)), Some([-188.0, 2006.0]));
    }
}
