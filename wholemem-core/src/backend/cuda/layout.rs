//! Checks, as a kernel is compiled, that it lays out each shared struct as Rust does.

use crate::memory::Span;

/// Where Rust puts the fields of a struct that a kernel declares as well.
pub(crate) struct StructLayout {
    /// The struct's name in the kernel.
    pub name: &'static str,
    pub size: usize,
    pub fields: &'static [Field],
}

pub(crate) struct Field {
    /// The field's name in the kernel.
    pub name: &'static str,
    pub offset: usize,
}

impl Field {
    pub const fn new(name: &'static str, offset: usize) -> Self {
        Self { name, offset }
    }
}

/// A `repr(C)` struct that kernels read. Its layout is listed in `Module::layouts`.
pub(crate) trait KernelStruct {
    const LAYOUT: StructLayout;
}

/// Implements [`KernelStruct`] for a struct whose name and field names are the same in the kernel.
macro_rules! kernel_struct {
    ($name:ident: $($field:ident),+ $(,)?) => {
        impl $crate::backend::cuda::KernelStruct for $name {
            const LAYOUT: $crate::backend::cuda::StructLayout = {
                use $crate::backend::cuda::{Field, StructLayout};
                // This fails to compile if a field is left out.
                let _ = |$name { $($field: _),+ }: $name| ();
                StructLayout {
                    name: stringify!($name),
                    size: size_of::<$name>(),
                    fields: &[
                        $(Field::new(stringify!($field), std::mem::offset_of!($name, $field))),+
                    ],
                }
            };
        }
    };
}
pub(crate) use kernel_struct;

impl StructLayout {
    /// CUDA source that compiles only if the kernel's struct has this layout.
    pub fn assertions(&self) -> String {
        let Self { name, size, fields } = self;
        let mut source = format!("CHECK_SIZE({name}, {size});\n");
        for field in *fields {
            source += &format!("CHECK_OFFSET({name}, {}, {});\n", field.name, field.offset);
        }
        source
    }
}

/// All spans are laid out alike, so one stands for the rest.
impl KernelStruct for Span<u64> {
    const LAYOUT: StructLayout = StructLayout {
        name: "Span<u64>",
        size: size_of::<Self>(),
        fields: &[Field::new("tagged_len", Self::LEN_OFFSET)],
    };
}
