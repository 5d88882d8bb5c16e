//! A slice of the original checkpoint, and the place in the file that the converter has given it.

use serde_json::Value;

use super::types::TensorTypes;
use crate::Slice;

/// Takes an index in the original tensor to one in the file's tensor.
type IndexMap = Box<dyn Fn(usize) -> usize>;

/// A slice that a family asks for, with its tensor's name taken apart.
pub(super) struct Wanted<'a> {
    pub slice: &'a Slice,
    /// The name within its layer, without `.weight` or `.bias`, such as `self_attn.q_proj`.
    pub module: &'a str,
    pub is_bias: bool,
    layer: Option<&'a str>,
    config: &'a Value,
    types: &'a TensorTypes,
}

/// The tensor of the file that holds all of a slice. Its last dimension counts as its columns.
pub(super) struct Place {
    pub tensor: String,
    /// The shape that the config implies for the file's tensor.
    pub shape: Vec<usize>,
    /// Whether the original's columns are the file's rows.
    pub is_transposed: bool,
    /// Gives a row of the file, for a row of the original or, if it is transposed, a column.
    pub rows: IndexMap,
    /// Gives a column of the file in the same way, or is `None` if the columns' order is unchanged.
    pub columns: Option<IndexMap>,
    /// Undoes what the converter has done to each value.
    pub restore: Option<fn(f32) -> f32>,
}

impl<'a> Wanted<'a> {
    pub fn new(slice: &'a Slice, config: &'a Value, types: &'a TensorTypes) -> Self {
        let in_layer = slice.tensor.strip_prefix("model.layers.").and_then(|it| it.split_once('.'));
        let (layer, name) = in_layer.map_or((None, &slice.tensor[..]), |it| (Some(it.0), it.1));
        let module = name.strip_suffix(".weight").or(name.strip_suffix(".bias")).unwrap_or(name);
        Self { slice, module, is_bias: name.ends_with("bias"), layer, config, types }
    }

    /// Returns a size that the config gives this layer. It is at least one, so that it may divide.
    pub fn size(&self, setting: &str) -> usize {
        let own = self.layer.and_then(|layer| self.config["per_layer_config"][layer].get(setting));
        own.unwrap_or(&self.config[setting]).as_u64().unwrap_or(1).clamp(1, 1 << 20) as usize
    }

    pub fn first_row(&self) -> usize {
        self.slice.corner()[0]
    }

    /// Returns the name of a tensor in this slice's layer.
    fn in_layer(&self, name: &str) -> String {
        self.layer.map_or(name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    fn tensor(&self, stem: &str) -> String {
        self.in_layer(&format!("{stem}.{}", if self.is_bias { "bias" } else { "weight" }))
    }

    /// Returns whether the file has this weight in the slice's layer, or this bias for a bias.
    pub fn has(&self, stem: &str) -> bool {
        self.types.get(&self.tensor(stem)).is_some()
    }

    /// Returns the place of a tensor that has only got another name.
    pub fn renamed(&self, stem: &str) -> Place {
        self.reshaped(stem, &self.slice.shape)
    }

    /// Returns the place of a tensor whose name does not end as the original's does.
    pub fn named(&self, name: &str) -> Place {
        Place { tensor: self.in_layer(name), ..self.renamed(name) }
    }

    /// Moves a matrix to row `first` of a tensor of so many `rows`, if the file has that tensor.
    pub fn or_stacked(&self, place: Place, stem: &str, first: usize, rows: usize) -> Place {
        if !self.has(stem) {
            return place;
        }
        let (tensor, shape) = (self.tensor(stem), vec![rows, place.stored_columns()]);
        Place { tensor, shape, ..place.with_rows(move |row| first + row) }
    }

    pub fn reshaped(&self, stem: &str, shape: &[usize]) -> Place {
        Place {
            tensor: self.tensor(stem),
            shape: shape.into(),
            is_transposed: false,
            rows: Box::new(|row| row),
            columns: None,
            restore: None,
        }
    }
}

impl Place {
    pub fn stored_columns(&self) -> usize {
        self.shape.last().map_or(1, |columns| *columns.max(&1))
    }

    /// Moves each row on from where it is so far.
    pub fn with_rows(self, moved: impl Fn(usize) -> usize + 'static) -> Self {
        let earlier = self.rows;
        Self { rows: Box::new(move |row| moved(earlier(row))), ..self }
    }

    /// Moves each column on from where it is so far.
    pub fn with_columns(self, moved: impl Fn(usize) -> usize + 'static) -> Self {
        let earlier = self.columns.unwrap_or_else(|| Box::new(|column| column));
        Self { columns: Some(Box::new(move |column| moved(earlier(column)))), ..self }
    }

    /// Moves the outputs, which are a matrix's rows and a vector's elements.
    pub fn with_outputs(self, moved: impl Fn(usize) -> usize + 'static) -> Self {
        if self.shape.len() == 1 { self.with_columns(moved) } else { self.with_rows(moved) }
    }

    /// Moves each row before this place's other moves.
    pub fn after_moving_rows(self, first: impl Fn(usize) -> usize + 'static) -> Self {
        let later = self.rows;
        Self { rows: Box::new(move |row| later(first(row))), ..self }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }
}
