import numpy as np
import pytest

from sparkdl import show_captions
from sparkdl.report.thumbnails import thumbnail
from tests.support import png, refusal

FILE = png(np.full((3, 4, 4), 200, np.uint8))


@pytest.mark.parametrize(
    ("kind", "image"), [("binary", FILE), ("array<byte>", np.frombuffer(FILE, np.int8).tolist())]
)
def test_a_join_of_images_and_predictions(spark, kind, image):
    schema = f"id string, data struct<image: {kind}>"
    images = spark.createDataFrame([("<i>", (image,)), ("2", None)], schema)
    text = "<script>a & b</script>" + " word" * 40
    results = spark.createDataFrame([("<i>", text), ("2", None)], "id string, prediction string")
    joined = images.join(results, images.id == results.id)
    html = show_captions(df=joined)._repr_html_()
    escaped = "&lt;script&gt;a &amp; b&lt;/script&gt;" + " word" * 40
    assert f"<td>&lt;i&gt;</td><td>{thumbnail(FILE)}</td><td>{escaped}</td>" in html
    assert "<td>2</td><td>NULL</td><td>NULL</td>" in html
    assert show_captions(joined, nrows=1)._repr_html_().count("<tr>") == 2
    assert 'no column "prediction"' in refusal(show_captions, images)
    assert "nrows must be" in refusal(show_captions, joined, -1)
