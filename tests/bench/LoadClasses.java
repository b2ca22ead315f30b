import java.io.IOException;
import java.util.jar.JarFile;
import java.util.zip.ZipEntry;

/**
 * Loads as many Flink classes as a starting TaskManager does. Then loads the classes of a first restore, and prints how
 * many nanoseconds those took.
 */
public final class LoadClasses {
    private LoadClasses() {}

    public static void main(String[] args) throws IOException {
        loadClass("org.apache.flink.runtime.taskexecutor.TaskManagerRunner");
        try (JarFile jar = new JarFile(args[0])) {
            jar.stream()
                    .map(ZipEntry::getName)
                    .filter(name -> name.startsWith("org/apache/flink/") && name.endsWith(".class"))
                    .filter(name -> !name.contains("rocksdb"))
                    .limit(10_000)
                    .forEach(name -> loadClass(name.substring(0, name.lastIndexOf('.')).replace('/', '.')));
        }
        long startNs = System.nanoTime();
        loadClass("org.apache.flink.state.rocksdb.RocksDBStateDownloader");
        loadClass("org.rocksdb.RocksDBException");
        System.out.println(System.nanoTime() - startNs);
    }

    private static void loadClass(String name) {
        try {
            Class.forName(name, false, LoadClasses.class.getClassLoader());
        } catch (ClassNotFoundException | LinkageError missingDependency) {
            // Some classes need libraries or modules that are not on the class path.
        }
    }
}
