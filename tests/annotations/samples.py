"""Stand-in slides, and a writer for each format, written from the formats' descriptions."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import shapely
from PIL import Image

from lobule.annotations import Annotations, shape_table, write_shapes
from lobule.frame import Box


def slide_like(width=200, height=160, bounds=None, whole_slide=False, vendor="hamamatsu"):
    """A slide's geometry without its pixels, with the properties of an NDPI file."""
    properties = {
        "hamamatsu.XOffsetFromSlideCentre": "4000000",
        "hamamatsu.YOffsetFromSlideCentre": "-1500000",
        "openslide.vendor": vendor,
        "openslide.mpp-x": "0.46",
        "openslide.mpp-y": "0.45",
    }
    bounds = bounds or Box(0, 0, width, height)
    return SimpleNamespace(
        path=Path(__file__),  # a file with no EXIF
        width=width,
        height=height,
        bounds=bounds,
        whole_slide=whole_slide,
        properties=properties,
    )


def drawn(*files):
    """Annotations from lists of (label, geometry or box corners), a list per file."""
    rows = [(number, *row) for number, file in enumerate(files) for row in file]
    geometries = [shapely.box(*shape) if isinstance(shape, tuple) else shape for _, _, shape in rows]
    table = shape_table(geometries, [row[1] for row in rows], origin="drawn")
    return Annotations(table.assign(file=[row[0] for row in rows]))


def centres_inside(geometry, window):
    """The oracle for rasterising: GEOS's point-in-polygon test, nudged off the edges."""
    rows, columns = np.mgrid[: window.height, : window.width]
    x, y = window.x + (columns + 0.5) * window.downsample, window.y + (rows + 0.5) * window.downsample
    return shapely.contains_xy(geometry, x + 1e-5, y + 1e-8)


def saved(path, content):
    if path.suffix == ".npy":
        np.save(path, content)
    elif isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def region_xml(vertices, kind="0", negative=0, text=""):
    points = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in vertices)
    return (
        f'<Region Type="{kind}" NegativeROA="{negative}" Text="{text}"><Vertices>{points}</Vertices></Region>'
    )


def imagescope_xml(*regions, name="duct"):
    layer = f'<Annotation Id="1" Name="{name}" Type="4"><Regions>{"".join(regions)}</Regions></Annotation>'
    return f"<Annotations>{layer}</Annotations>"


def asap_xml(*shapes):
    body = ""
    for kind, vertices in shapes:
        points = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(vertices))
        body += (
            f'<Annotation Type="{kind}" PartOfGroup="duct"><Coordinates>{points}</Coordinates></Annotation>'
        )
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


def feature(geometry, label="duct", **properties):
    outline = geometry if isinstance(geometry, dict) else shapely.geometry.mapping(geometry)
    return {
        "type": "Feature",
        "geometry": outline,
        "properties": {"classification": {"name": label}, **properties},
    }


def nanometres(x, y, slide):
    return f"<x>{4000000 + (x - slide.width / 2) * 460}</x><y>{-1500000 + (y - slide.height / 2) * 450}</y>"


def ndpa_xml(*bodies):
    states = "".join(f"<ndpviewstate><title>duct</title>{body}</ndpviewstate>" for body in bodies)
    return f"<annotations>{states}</annotations>"


def _imagescope(folder, boxes, slide):
    return saved(folder / "a.xml", imagescope_xml(*(region_xml(box.exterior.coords) for box in boxes)))


def _asap(folder, boxes, slide):
    return saved(folder / "a.xml", asap_xml(*(("Polygon", box.exterior.coords[:-1]) for box in boxes)))


def _geojson(folder, boxes, slide):
    features = [feature(shapely.affinity.translate(box, -slide.bounds.x, -slide.bounds.y)) for box in boxes]
    return saved(folder / "a.geojson", {"type": "FeatureCollection", "features": features})


def _ndpa(folder, boxes, slide):
    lists = (
        "".join(f"<point>{nanometres(*xy, slide)}</point>" for xy in box.exterior.coords) for box in boxes
    )
    bodies = (f'<annotation type="freehand"><pointlist>{points}</pointlist></annotation>' for points in lists)
    return saved(folder / "a.ndpi.ndpa", ndpa_xml(*bodies))


def _spreadsheet(folder, boxes, slide):
    rows = "".join(f"{','.join(map(str, box.bounds))},duct\n" for box in boxes)
    return saved(folder / "a.csv", f"xmin,ymin,xmax,ymax,class\n{rows}")


def _parquet(folder, boxes, slide):
    write_shapes(folder / "a.parquet", shape_table(boxes, "duct", origin="drawn"))
    return folder / "a.parquet"


def _mask(folder, boxes, slide):
    mask = np.zeros((slide.height // 2, slide.width // 2), np.uint8)
    for left, top, right, bottom in (shapely.bounds(boxes).reshape(-1, 4) / 2).astype(int):
        mask[top:bottom, left:right] = 255
    return saved(folder / "a.png", mask)


def coco_json(names, annotations, size=(200, 160)):
    return {
        "images": [
            {"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(names)
        ],
        "categories": [{"id": 5, "name": "duct"}, {"id": 9, "name": "fat"}],
        "annotations": [{"image_id": 0, "category_id": 5} | item for item in annotations],
    }


def labelme_json(*shapes, size=(200, 160)):
    items = [{"label": "duct", "shape_type": kind, "points": points, **more} for kind, points, more in shapes]
    return {"version": "5.5.0", "flags": {}, "shapes": items, "imageWidth": size[0], "imageHeight": size[1]}


def _coco(folder, boxes, slide):
    items = [{"segmentation": [shapely.get_coordinates(box)[:-1].ravel().tolist()]} for box in boxes]
    items.append({"image_id": 1, "bbox": [0, 0, 5, 5]})
    return saved(folder / "coco.json", coco_json([slide.path.name, "other.png"], items))


def _labelme(folder, boxes, slide):
    shapes = [("polygon", box.exterior.coords[:-1], {}) for box in boxes]
    return saved(folder / "a.json", labelme_json(*shapes))


def _mask_as(suffix):
    def write(folder, boxes, slide):
        with Image.open(_mask(folder, boxes, slide)) as mask:
            return saved(folder / f"a{suffix}", np.asarray(mask))

    return write


WRITERS = {
    writer.__name__[1:]: writer
    for writer in (_imagescope, _asap, _geojson, _ndpa, _spreadsheet, _parquet, _mask, _coco, _labelme)
} | {"npy": _mask_as(".npy"), "bmp": _mask_as(".bmp")}
