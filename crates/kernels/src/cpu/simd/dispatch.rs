//! Compiles a kernel once for each instruction set, and picks one at run time.

/// Defines `fn name(isa: Isa, ..)`, which runs its body compiled for that instruction set.
///
/// Whatever the body calls on `simd` must be inlined into it, so helpers are `#[inline(always)]`
/// functions and not closures.
macro_rules! kernel {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident $(<$(const $constant:ident: $kind:ty),+>)?
        ($simd:ident $(, $argument:ident: $type:ty)* $(,)?) $(-> $output:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $visibility fn $name<$($(const $constant: $kind),+)?>(
            isa: $crate::cpu::isa::Isa $(, $argument: $type)*
        ) $(-> $output)? {
            use $crate::cpu::{isa::Kind, simd};

            #[inline(always)]
            fn generic<S: simd::Simd, $($(const $constant: $kind),+)?>(
                $simd: S $(, $argument: $type)*
            ) $(-> $output)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2<$($(const $constant: $kind),+)?>($($argument: $type),*) $(-> $output)? {
                generic::<_, $($($constant),+)?>(simd::avx2::Avx2::new() $(, $argument)*)
            }
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
            fn avx512<$($(const $constant: $kind),+)?>($($argument: $type),*) $(-> $output)? {
                generic::<_, $($($constant),+)?>(simd::avx512::Avx512::new() $(, $argument)*)
            }
            #[cfg(target_arch = "aarch64")]
            #[target_feature(enable = "dotprod")]
            fn neon<$($(const $constant: $kind),+)?>($($argument: $type),*) $(-> $output)? {
                generic::<_, $($($constant),+)?>(simd::neon::Neon::new() $(, $argument)*)
            }

            // SAFETY: an `Isa` exists only for instructions that this CPU has.
            match isa.kind() {
                Kind::Scalar => {
                    generic::<_, $($($constant),+)?>(simd::scalar::Scalar $(, $argument)*)
                }
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => unsafe { avx2::<$($($constant),+)?>($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 => unsafe { avx512::<$($($constant),+)?>($($argument),*) },
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => unsafe { neon::<$($($constant),+)?>($($argument),*) },
            }
        }
    };
}
pub(in crate::cpu) use kernel;
