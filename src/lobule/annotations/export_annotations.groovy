// Exports a QuPath project's objects for Lobule: one GeoJSON file per image, named after the image,
// in the folder "annotations" of the project. Needs QuPath 0.4 or later.
// Open it in Automate > Script editor, and choose Run > Run for project.

// Lobule's predictions arrive as detections when there are thousands, so leaving detections out would lose
// your corrections. Set this to false only to leave out the results of QuPath's own cell detection.
def withDetections = true

def objects = new ArrayList(getAnnotationObjects())
def detections = getDetectionObjects()
if (withDetections) {
    // Lobule gives every prediction a class. A detection without one says nothing to learn from.
    objects.addAll(detections.findAll { it.getPathClass() != null })
}

// Bio-Formats calls the image in x.ome.tif "x.ome.tif - Image0". Keep that ending only where it tells apart
// several images of one file.
def fileOf = { String imageName -> imageName.replaceFirst(/(\.[A-Za-z][A-Za-z0-9]{1,7}) - .*/, '$1') }
def imageName = getProjectEntry().getImageName()
def fileName = fileOf(imageName)
def shared = getProject()?.getImageList()?.count { fileOf(it.getImageName()) == fileName } > 1
def name = GeneralTools.getNameWithoutExtension(fileName) + (shared ? imageName.substring(fileName.length()) : '')
name = name.replaceAll('[\\\\/:*?"<>|]', '_')

if (objects.isEmpty()) {
    // An empty file would say that the image was reviewed and holds nothing.
    println "${name}: no annotations, so no file"
    return
}
def folder = buildFilePath(PROJECT_BASE_DIR, 'annotations')
mkdirs(folder)
exportObjectsToGeoJson(objects, buildFilePath(folder, name + '.geojson'), 'FEATURE_COLLECTION')
def leftOut = getAnnotationObjects().size() + detections.size() - objects.size()
println "${name}: ${objects.size()} objects" + (leftOut ? ", and ${leftOut} detections left out" : '')
