// Exports a QuPath project's annotations for Lobule: one GeoJSON file per image, named after the image,
// in the folder "annotations" of the project. Needs QuPath 0.4 or later.
// Open it in Automate > Script editor, and choose Run > Run for project.

def withDetections = false  // true also exports cells and other detections

def objects = new ArrayList(getAnnotationObjects())
if (withDetections)
    objects.addAll(getDetectionObjects())

def name = GeneralTools.getNameWithoutExtension(getProjectEntry().getImageName()).replaceAll('[\\\\/:*?"<>|]', '_')
if (objects.isEmpty()) {
    // An empty file would say that the image was reviewed and holds nothing.
    println "${name}: no annotations, so no file"
    return
}
def folder = buildFilePath(PROJECT_BASE_DIR, 'annotations')
mkdirs(folder)
exportObjectsToGeoJson(objects, buildFilePath(folder, name + '.geojson'), 'FEATURE_COLLECTION')
println "${name}: ${objects.size()} objects"
