//! What the host and the `.cu` files must agree on.

/// The token id that stands for none, as in `common.cuh`.
pub(super) const NO_TOKEN: u32 = u32::MAX;

/// Declares structs that a `.cu` file has too, with the same fields in the same order. The `.cu`
/// file describes the fields.
macro_rules! mirrored {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $type),* }
    )*};
}
pub(super) use mirrored;
