"""The stored runs' models and encoders. None needs a framework, and all sum alike everywhere."""

import re
import zlib

import numpy as np

INSECTS = ["ant", "bee", "fly", "wasp"]
SIZES = ["head", "legs", "wings", "sting"]
ASKED = []


def insect_scores(table):
    return 2 * table[SIZES].to_numpy(float)


def expert(table):
    ASKED.append(len(table))
    return table["ring"].to_numpy(int) % 4


def tag_scores(rows):
    return 4 * np.asarray(rows, float)[:, :3] - 4


def find_cities(texts):
    return [[(*found.span(), "LOC") for found in re.finditer("Oslo", text)] for text in texts]


def encode(texts):
    """Sums a vector of small whole numbers over the pairs of letters in each text."""

    def vector(pair):
        return np.frombuffer(zlib.crc32(pair.encode()).to_bytes(4) * 2, np.uint8) % [*range(5, 13)]

    return np.array(
        [sum(vector(text[i : i + 2]) for i in range(len(text) + 1)) for text in texts], float
    )
