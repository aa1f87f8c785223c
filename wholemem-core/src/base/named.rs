//! Enums that users name in text.

/// Implements `Display` and `FromStr` for an enum, given what to call it in an error and a
/// lowercase name for each variant.
macro_rules! named {
    ($type:ident, $what:literal: $($variant:ident $name:literal),+ $(,)?) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name),+
                })
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(name: &str) -> $crate::Result<Self> {
                match name.to_lowercase().as_str() {
                    $($name => Ok(Self::$variant),)+
                    _ => Err(wholemem_comm::error!(
                        InvalidInput,
                        "the {} {name:?} is none of {}",
                        $what,
                        [$($name),+].join(", ")
                    )),
                }
            }
        }
    };
}
pub(crate) use named;
