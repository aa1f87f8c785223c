//! Chooses the leaves of a Parquet schema that make up a row.

use crate::Result;
use crate::base::DType;
use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::file::metadata::ParquetMetaData;
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor, Type as Field};
use std::collections::HashMap;
use wholemem_comm::{ensure, error};

/// The fields of a Spark ML vector.
const VECTOR_FIELDS: [&str; 4] = ["type", "size", "indices", "values"];
/// What pandas calls the column of an index that has no name.
const UNNAMED_INDEX: &str = "__index_level_0__";

/// A column of numbers, or of lists of numbers.
#[derive(Clone)]
pub(super) struct Leaf {
    /// Its position among all leaves of the file.
    pub index: usize,
    /// What the user calls it.
    pub name: String,
    pub dtype: DType,
    pub holds_lists: bool,
}

/// The leaves to read: any number that hold numbers, or a single one that holds lists.
#[derive(Default)]
pub(super) struct Selection {
    pub leaves: Vec<Leaf>,
    /// For Spark ML vectors, the leaf that says whether each is dense.
    pub vector_types: Option<Leaf>,
}

impl Selection {
    /// The leaves of the `selected` columns, or else of all columns but an index.
    pub fn new(
        metadata: &ParquetMetaData,
        selected: Option<&[String]>,
        file_is_empty: bool,
    ) -> Result<Self> {
        let names = match selected {
            Some(names) => names.to_vec(),
            None => data_columns(metadata),
        };
        let schema = Schema::new(metadata.file_metadata().schema_descr(), file_is_empty);
        let mut selection = Self::default();
        for name in &names {
            selection.add(&schema, name)?;
        }

        if selection.leaves.len() > 1
            && let Some(leaf) = selection.leaves.iter().find(|leaf| leaf.holds_lists)
        {
            return Err(error!(
                InvalidInput,
                "the column {:?} holds lists: with `columns`, select either this column alone or \
                 only columns of numbers",
                leaf.name
            ));
        }
        Ok(selection)
    }

    /// Adds the column `name`, or the nested field with that dotted path.
    fn add(&mut self, schema: &Schema, name: &str) -> Result<()> {
        let Some(leaves) = schema.leaves_by_column.get(name) else {
            let index = schema.find_nested(name)?;
            self.leaves.push(schema.leaf(index, name)?);
            return Ok(());
        };
        let fields = schema.field_names(leaves);
        let index = match leaves[..] {
            [index] if !schema.is_nested(index) => index,
            [types, _size, _indices, values] if fields == VECTOR_FIELDS => {
                self.vector_types = Some(schema.leaf(types, name)?);
                values
            }
            _ if fields.iter().any(String::is_empty) => {
                return Err(error!(
                    InvalidInput,
                    "it has several columns called {name:?}"
                ));
            }
            _ => {
                return Err(error!(
                    InvalidInput,
                    "the column {name:?} is nested, with the fields {fields:?}: select them, as in \
                     columns=\"{name}.{}\"",
                    fields[0]
                ));
            }
        };
        self.leaves.push(schema.leaf(index, name)?);
        Ok(())
    }

    pub fn names(&self) -> Vec<&str> {
        self.leaves.iter().map(|leaf| leaf.name.as_str()).collect()
    }

    /// The dtype that all leaves have. If they differ, `cast` is needed, and is the answer.
    pub fn dtype(&self, cast: Option<DType>) -> Result<DType> {
        let Some(first) = self.leaves.first() else {
            return Ok(DType::F32);
        };
        let Some(other) = self.leaves.iter().find(|leaf| leaf.dtype != first.dtype) else {
            return Ok(first.dtype);
        };
        if let Some(cast) = cast {
            return Ok(cast);
        }
        Err(error!(
            InvalidInput,
            "the column {:?} is {}, but {:?} is {}: give the table's dtype",
            first.name,
            first.dtype,
            other.name,
            other.dtype
        ))
    }
}

/// A file's schema, arranged to look leaves up by name.
struct Schema<'a> {
    descriptor: &'a SchemaDescriptor,
    /// For each leaf, the name of its column and of the fields that lead to it.
    paths: Vec<Vec<&'a str>>,
    leaves_by_column: HashMap<&'a str, Vec<usize>>,
    file_is_empty: bool,
}

impl<'a> Schema<'a> {
    fn new(descriptor: &'a SchemaDescriptor, file_is_empty: bool) -> Self {
        let mut paths = Vec::new();
        let mut leaves_by_column: HashMap<&str, Vec<usize>> = HashMap::new();
        for leaf in 0..descriptor.num_columns() {
            let path = path_of(descriptor, leaf);
            leaves_by_column.entry(path[0]).or_default().push(leaf);
            paths.push(path);
        }
        Self {
            descriptor,
            paths,
            leaves_by_column,
            file_is_empty,
        }
    }

    fn is_nested(&self, leaf: usize) -> bool {
        self.paths[leaf].len() > 1
    }

    /// The dotted paths of `leaves` within their column. That of a leaf that is not nested is "".
    fn field_names(&self, leaves: &[usize]) -> Vec<String> {
        leaves
            .iter()
            .map(|&leaf| self.paths[leaf][1..].join("."))
            .collect()
    }

    /// The leaf with a dotted path such as `a.b`.
    fn find_nested(&self, name: &str) -> Result<usize> {
        self.paths
            .iter()
            .position(|path| path.join(".") == name)
            .ok_or_else(|| error!(InvalidInput, "it has no column {name:?}"))
    }

    fn leaf(&self, index: usize, name: &str) -> Result<Leaf> {
        let column = &self.descriptor.columns()[index];
        ensure!(
            column.max_rep_level() <= 1,
            InvalidInput,
            "the column {name:?} holds lists of lists"
        );
        let dtype = match dtype_of(column) {
            Some(dtype) => dtype,
            // The columns of an empty frame often have no type.
            None if self.file_is_empty => DType::F32,
            None => {
                return Err(error!(
                    InvalidInput,
                    "the column {name:?} has a type that a table cannot hold: select the other \
                     columns with `columns`"
                ));
            }
        };
        Ok(Leaf {
            index,
            name: name.to_owned(),
            dtype,
            holds_lists: column.max_rep_level() == 1,
        })
    }
}

fn dtype_of(column: &ColumnDescriptor) -> Option<DType> {
    use ConvertedType::*;
    // Times, for example, are integers with a logical type.
    let logical_type = column.logical_type_ref();
    let is_float16 = logical_type == Some(&LogicalType::Float16);
    let dtype = match (column.physical_type(), column.converted_type()) {
        (Type::BOOLEAN, _) => DType::Bool,
        (Type::FLOAT, _) => DType::F32,
        (Type::DOUBLE, _) => DType::F64,
        (Type::INT32, INT_8) => DType::I8,
        (Type::INT32, UINT_8) => DType::U8,
        (Type::INT32, INT_16) => DType::I16,
        (Type::INT32, INT_32 | UINT_16) => DType::I32,
        (Type::INT32, NONE) if logical_type.is_none() => DType::I32,
        (Type::INT32, UINT_32) => DType::I64,
        (Type::INT64, INT_64 | UINT_64) => DType::I64,
        (Type::INT64, NONE) if logical_type.is_none() => DType::I64,
        (Type::FIXED_LEN_BYTE_ARRAY, _) if is_float16 => DType::F16,
        _ => return None,
    };
    Some(dtype)
}

/// The names that lead to a leaf, without those that Parquet adds for a list. So the path
/// `x.list.element` becomes `x`.
fn path_of(schema: &SchemaDescriptor, leaf: usize) -> Vec<&str> {
    let mut parent = schema.get_column_root(leaf);
    let mut parent_wraps_element = false;
    let mut path = vec![parent.name()];
    for name in schema.columns()[leaf].path().parts().iter().skip(1) {
        let Some(field) = child(parent, name) else {
            break;
        };
        let parent_is_list = parent.get_basic_info().converted_type() == ConvertedType::LIST;
        if !parent_is_list && !parent_wraps_element {
            path.push(field.name());
        }
        parent_wraps_element = parent_is_list && field.is_group() && field.get_fields().len() == 1;
        parent = field;
    }
    path
}

fn child<'a>(parent: &'a Field, name: &str) -> Option<&'a Field> {
    // Where two fields have the same name, a path can lead to the one that is not a group.
    if !parent.is_group() {
        return None;
    }
    let fields = parent.get_fields();
    let field = fields.iter().find(|field| field.name() == name)?;
    Some(field)
}

/// The names of all columns but those that hold a frame's index.
fn data_columns(metadata: &ParquetMetaData) -> Vec<String> {
    let index_columns = pandas_index_columns(metadata).unwrap_or_default();
    let mut names = Vec::new();
    for field in metadata.file_metadata().schema().get_fields() {
        let name = field.name().to_owned();
        if name != UNNAMED_INDEX && !index_columns.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// The columns that hold a frame's index, if pandas or Dask has listed them in the footer.
fn pandas_index_columns(metadata: &ParquetMetaData) -> Option<Vec<String>> {
    let entries = metadata.file_metadata().key_value_metadata()?;
    let entry = entries.iter().find(|entry| entry.key == "pandas")?;
    let json: serde_json::Value = serde_json::from_str(entry.value.as_ref()?).ok()?;
    let columns = json["index_columns"].as_array()?;
    // A range index has no column, and is listed as an object.
    let names = columns.iter().filter_map(|column| column.as_str());
    Some(names.map(String::from).collect())
}
