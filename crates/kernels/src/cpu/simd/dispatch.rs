//! Compiles a kernel once for each instruction set, and picks one at run time.

/// Defines `fn name(isa: Isa, ..)`, which runs its body compiled for that instruction set.
///
/// Whatever the body calls on `simd` must be inlined into it, so helpers are `#[inline(always)]`
/// functions and not closures.
macro_rules! kernel {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident($simd:ident $(, $argument:ident: $type:ty)* $(,)?)
        $(-> $output:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $visibility fn $name(isa: $crate::cpu::isa::Isa $(, $argument: $type)*) $(-> $output)? {
            use $crate::cpu::{isa::Kind, simd};

            #[inline(always)]
            fn generic<S: simd::Simd>($simd: S $(, $argument: $type)*) $(-> $output)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2($($argument: $type),*) $(-> $output)? {
                generic(simd::avx2::Avx2::new() $(, $argument)*)
            }
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
            fn avx512($($argument: $type),*) $(-> $output)? {
                generic(simd::avx512::Avx512::new() $(, $argument)*)
            }
            #[cfg(target_arch = "aarch64")]
            #[target_feature(enable = "dotprod")]
            fn neon($($argument: $type),*) $(-> $output)? {
                generic(simd::neon::Neon::new() $(, $argument)*)
            }

            // SAFETY: an `Isa` exists only for instructions that this CPU has.
            match isa.kind() {
                Kind::Scalar => generic(simd::scalar::Scalar $(, $argument)*),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => unsafe { avx2($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 => unsafe { avx512($($argument),*) },
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => unsafe { neon($($argument),*) },
            }
        }
    };
}
pub(in crate::cpu) use kernel;
