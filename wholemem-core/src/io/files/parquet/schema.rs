//! Which leaves of a Parquet schema make up a row.

use crate::{DType, Result};
use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::file::metadata::ParquetMetaData;
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor, Type as Field};
use std::collections::HashMap;
use wholemem_comm::{ensure, error};

/// The fields of a vector of Spark ML's.
const VECTOR_FIELDS: [&str; 4] = ["type", "size", "indices", "values"];

/// A column of numbers, or of lists of them.
#[derive(Clone)]
pub(super) struct Leaf {
    /// Its position among all leaves of the file.
    pub index: usize,
    /// What the user calls it.
    pub name: String,
    pub dtype: DType,
    pub lists: bool,
}

pub(super) struct Selection {
    pub leaves: Vec<Leaf>,
    /// For Spark's vectors, the leaf that says of each whether it is dense.
    pub vector_kinds: Option<Leaf>,
}

fn dtype_of(column: &ColumnDescriptor) -> Option<DType> {
    use ConvertedType::*;
    let plain = column.logical_type_ref().is_none();
    Some(match (column.physical_type(), column.converted_type()) {
        (Type::BOOLEAN, _) => DType::Bool,
        (Type::FLOAT, _) => DType::F32,
        (Type::DOUBLE, _) => DType::F64,
        (Type::INT32, INT_8) => DType::I8,
        (Type::INT32, UINT_8) => DType::U8,
        (Type::INT32, INT_16) => DType::I16,
        (Type::INT32, INT_32 | UINT_16) => DType::I32,
        (Type::INT32, NONE) if plain => DType::I32,
        (Type::INT32, UINT_32) | (Type::INT64, INT_64 | UINT_64) => DType::I64,
        (Type::INT64, NONE) if plain => DType::I64,
        (Type::FIXED_LEN_BYTE_ARRAY, _)
            if column.logical_type_ref() == Some(&LogicalType::Float16) =>
        {
            DType::F16
        }
        _ => return None,
    })
}

/// The names that lead to a leaf, without those that only spell out a list.
fn path_of(schema: &SchemaDescriptor, leaf: usize) -> Vec<&str> {
    let is_list = |field: &Field| field.get_basic_info().converted_type() == ConvertedType::LIST;
    let mut parent = schema.get_column_root(leaf);
    let mut path = vec![parent.name()];
    let mut wraps_an_element = false;
    for name in schema.columns()[leaf].path().parts().iter().skip(1) {
        let Some(field) = parent
            .get_fields()
            .iter()
            .find(|field| field.name() == name)
        else {
            break;
        };
        if !is_list(parent) && !wraps_an_element {
            path.push(field.name());
        }
        wraps_an_element = is_list(parent) && field.is_group() && field.get_fields().len() == 1;
        parent = field;
    }
    path
}

/// The columns in which pandas and Dask keep a frame's index.
fn index_columns(metadata: &ParquetMetaData) -> Vec<String> {
    let pandas = metadata
        .file_metadata()
        .key_value_metadata()
        .into_iter()
        .flatten()
        .find(|pair| pair.key == "pandas");
    let notes: serde_json::Value = pandas
        .and_then(|pair| serde_json::from_str(pair.value.as_ref()?).ok())
        .unwrap_or_default();
    let listed = notes["index_columns"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|name| name.as_str());
    listed
        .chain(["__index_level_0__"])
        .map(String::from)
        .collect()
}

/// A file's leaves, by the names that select them.
struct Names<'a> {
    schema: &'a SchemaDescriptor,
    paths: Vec<Vec<&'a str>>,
    /// The leaves of each column.
    columns: HashMap<&'a str, Vec<usize>>,
    is_empty: bool,
}

impl Names<'_> {
    fn leaf(&self, index: usize, name: &str) -> Result<Leaf> {
        let column = &self.schema.columns()[index];
        ensure!(
            column.max_rep_level() <= 1,
            InvalidInput,
            "the column {name:?} holds lists of lists"
        );
        // An empty frame's columns often have no type.
        let dtype = dtype_of(column).or(self.is_empty.then_some(DType::F32)).ok_or_else(|| {
            error!(
                InvalidInput,
                "the column {name:?} holds no numbers of a table's dtypes: choose the others with `columns`"
            )
        })?;
        Ok(Leaf {
            index,
            name: name.into(),
            dtype,
            lists: column.max_rep_level() == 1,
        })
    }

    /// Adds what `name` stands for.
    fn select(&self, name: &str, selection: &mut Selection) -> Result<()> {
        let index = match self.columns.get(name).map(Vec::as_slice) {
            Some(&[index]) if self.paths[index].len() == 1 => index,
            Some(&[kinds, _, _, values]) if self.fields(name) == VECTOR_FIELDS => {
                selection.vector_kinds = Some(self.leaf(kinds, name)?);
                values
            }
            Some(_) if self.fields(name).contains(&String::new()) => {
                return Err(error!(
                    InvalidInput,
                    "it has several columns called {name:?}"
                ));
            }
            Some(_) => {
                let fields = self.fields(name);
                return Err(error!(
                    InvalidInput,
                    "the column {name:?} is nested, with the fields {fields:?}: select them, as in columns=\"{name}.{}\"",
                    fields[0]
                ));
            }
            None => {
                let found = self.paths.iter().position(|path| path.join(".") == name);
                found.ok_or_else(|| error!(InvalidInput, "it has no column {name:?}"))?
            }
        };
        selection.leaves.push(self.leaf(index, name)?);
        Ok(())
    }

    fn fields(&self, column: &str) -> Vec<String> {
        self.columns[column]
            .iter()
            .map(|&leaf| self.paths[leaf][1..].join("."))
            .collect()
    }
}

impl Selection {
    /// The leaves of `selected`, or else of every column but an index.
    pub fn new(
        metadata: &ParquetMetaData,
        selected: Option<&[String]>,
        is_empty: bool,
    ) -> Result<Self> {
        let schema = metadata.file_metadata().schema_descr();
        let paths: Vec<_> = (0..schema.num_columns())
            .map(|leaf| path_of(schema, leaf))
            .collect();
        let mut columns = HashMap::<_, Vec<_>>::new();
        paths
            .iter()
            .enumerate()
            .for_each(|(leaf, path)| columns.entry(path[0]).or_default().push(leaf));
        let names = Names {
            schema,
            paths,
            columns,
            is_empty,
        };

        let index = index_columns(metadata);
        let all = schema
            .root_schema()
            .get_fields()
            .iter()
            .map(|field| field.name().to_owned());
        let all: Vec<String> = all.filter(|name| !index.contains(name)).collect();
        let mut selection = Self {
            leaves: Vec::new(),
            vector_kinds: None,
        };
        for name in selected.unwrap_or(&all) {
            names.select(name, &mut selection)?;
        }
        if let Some(leaf) = selection
            .leaves
            .iter()
            .find(|leaf| leaf.lists && selection.leaves.len() > 1)
        {
            return Err(error!(
                InvalidInput,
                "the column {:?} holds lists: select it alone with `columns`, or only columns of numbers",
                leaf.name
            ));
        }
        Ok(selection)
    }

    /// The dtype that all leaves have, or else `cast`.
    pub fn dtype(&self, cast: Option<DType>) -> Result<DType> {
        let Some(first) = self.leaves.first() else {
            return Ok(DType::F32);
        };
        let Some(odd) = self.leaves.iter().find(|leaf| leaf.dtype != first.dtype) else {
            return Ok(first.dtype);
        };
        cast.ok_or_else(|| {
            error!(
                InvalidInput,
                "the column {:?} is {}, but {:?} is {}: give the table's dtype",
                first.name,
                first.dtype,
                odd.name,
                odd.dtype
            )
        })
    }
}
