"""The built-in cells: equations, a file for each family."""

from gatewise.cells.convolutional import convlstm
from gatewise.cells.gru import gru, gru_cho, mingru
from gatewise.cells.heads import gated_deltanet, mamba2, mlstm, rwkv7
from gatewise.cells.liquid import cfc, ltc
from gatewise.cells.lstm import cifg, layernorm_lstm, lstm, lstm1997, peephole, slstm
from gatewise.cells.onnx import onnx_gru, onnx_lstm, onnx_rnn
from gatewise.cells.plain import indrnn, rnn, rnn_relu
from gatewise.cells.state_space import lru, mamba, mamba_block
from gatewise.graph.cell import Cell

CELLS: dict[str, Cell] = {
    cell.__name__: cell
    for cell in (
        rnn,
        rnn_relu,
        indrnn,
        lstm,
        lstm1997,
        peephole,
        cifg,
        layernorm_lstm,
        slstm,
        mlstm,
        convlstm,
        gru,
        gru_cho,
        mingru,
        lru,
        mamba,
        mamba2,
        gated_deltanet,
        rwkv7,
        ltc,
        cfc,
    )
}

# Pickles name the public path, so that files can move.
for _cell in (*CELLS.values(), mamba_block, onnx_rnn, onnx_gru, onnx_lstm):
    _cell.__module__ = __name__


def find(cell: str | Cell) -> Cell:
    if isinstance(cell, Cell):
        return cell
    if not isinstance(cell, str):
        raise TypeError(f"a cell is a name or a function under @gatewise.cell, not a {type(cell).__name__}")
    if cell.lower() not in CELLS:
        raise ValueError(f"there is no cell {cell!r}; choose from {', '.join(CELLS)}")
    return CELLS[cell.lower()]
