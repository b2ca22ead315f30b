package dev.statestore.hook;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.net.InetSocketAddress;
import java.util.UUID;

/**
 * Tests whether this TaskManager can write below a directory, with Flink's own file system plugins and credentials.
 *
 * <p>{@code PUT /POD_UID} takes a line with a request id and a line with the directory's URI. The first request
 * with an id starts the probe, and every response has that probe's state.
 */
final class FlinkAccessProbe {
    private static final int PORT = 9753;
    private static final int MAX_CAUSE_DEPTH = 16;

    private final ClassLoader flinkLoader;
    /** Only the server's dispatcher thread uses {@code requestId} and {@code probeThread}. */
    private String requestId;
    private Thread probeThread;
    private volatile String errorMessage;

    private FlinkAccessProbe(ClassLoader flinkLoader) {
        this.flinkLoader = flinkLoader;
    }

    static void startServer(ClassLoader flinkLoader) {
        // The server's threads inherit the daemon flag from the thread that starts the server.
        startDaemon(() -> {
            try {
                String path = "/".concat(System.getenv("STATESTORE_POD_UID"));
                HttpServer server = HttpServer.create(new InetSocketAddress(PORT), 0);
                server.createContext(path, new FlinkAccessProbe(flinkLoader)::handleRequest);
                server.start();
            } catch (Throwable failure) {
                System.err.println("statestore: cannot listen for access probes on port " + PORT + ": " + failure);
            }
        });
    }

    private static Thread startDaemon(Runnable task) {
        Thread thread = new Thread(task, "statestore-access-probe");
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    private void handleRequest(HttpExchange exchange) throws IOException {
        try {
            BufferedReader lines = new BufferedReader(new InputStreamReader(exchange.getRequestBody(), UTF_8));
            String id = lines.readLine();
            String directory = lines.readLine();
            if (directory == null) {
                exchange.sendResponseHeaders(400, -1);
                return;
            }
            // A write can block for minutes, so a new request waits for the previous probe's thread.
            boolean isIdle = probeThread == null || !probeThread.isAlive();
            boolean isDone = isIdle && id.equals(requestId);
            if (isIdle && !isDone) {
                requestId = id;
                probeThread = startDaemon(() -> errorMessage = runProbe(directory));
            }
            String error = Status.quoteJson(isDone ? errorMessage : null);
            byte[] response = ("{\"done\":" + isDone + ",\"error\":" + error + "}").getBytes(UTF_8);
            exchange.sendResponseHeaders(200, response.length);
            exchange.getResponseBody().write(response);
        } finally {
            exchange.close();
        }
    }

    /** Returns the root cause of the failure, or null if the write succeeded. */
    private String runProbe(String directory) {
        try {
            writeProbeFile(directory);
            return null;
        } catch (Throwable failure) {
            Throwable cause = failure;
            for (int depth = 0; depth < MAX_CAUSE_DEPTH && cause.getCause() != null; depth++) {
                cause = cause.getCause();
            }
            return cause.toString();
        }
    }

    private void writeProbeFile(String directory) throws ReflectiveOperationException, IOException {
        Class<?> pathType = flinkLoader.loadClass("org.apache.flink.core.fs.Path");
        Class<?> fileSystemType = flinkLoader.loadClass("org.apache.flink.core.fs.FileSystem");
        Class<?> writeModeType = flinkLoader.loadClass("org.apache.flink.core.fs.FileSystem$WriteMode");
        // The path has the form of a savepoint's, so the same bucket policies apply to both.
        String probeDirectory = directory + "/savepoint-000000-" + UUID.randomUUID().toString().substring(24);
        Object file = pathType.getConstructor(String.class).newInstance(probeDirectory + "/" + UUID.randomUUID());
        Object fileSystem = pathType.getMethod("getFileSystem").invoke(file);
        Object noOverwrite = writeModeType.getField("NO_OVERWRITE").get(null);
        try (OutputStream output = (OutputStream)
                fileSystemType.getMethod("create", pathType, writeModeType).invoke(fileSystem, file, noOverwrite)) {
            output.write(0);
        }
        try {
            Object parent = pathType.getMethod("getParent").invoke(file);
            fileSystemType.getMethod("delete", pathType, boolean.class).invoke(fileSystem, parent, true);
        } catch (ReflectiveOperationException deleteDenied) {
            // A savepoint needs no permission to delete. The archive Job removes the directory instead.
        }
    }
}
