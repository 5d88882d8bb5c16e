//! Which instructions this CPU has.

use std::{fmt, str::FromStr};

/// The number of SIMD lanes that kernels see, whatever the width of the registers.
pub(super) const LANES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// An instruction set that this CPU can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

impl Isa {
    pub const SCALAR: Self = Self(Kind::Scalar);

    /// Returns the instruction sets that this CPU has, the fastest first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            (
                Kind::Avx512,
                has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512vnni"),
            ),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, has!("avx2") && has!("fma") && has!("f16c")),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, std::arch::is_aarch64_feature_detected!("dotprod")),
            (Kind::Scalar, true),
        ];
        candidates.into_iter().filter_map(|(kind, present)| present.then_some(Self(kind))).collect()
    }

    pub fn fastest() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "avx512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "neon",
        }
    }

    pub(super) fn kind(self) -> Kind {
        self.0
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let available = Self::available();
        available.iter().copied().find(|isa| isa.name() == name).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
            format!("this CPU has no {name:?}; it has {}", names.join(", "))
        })
    }
}
