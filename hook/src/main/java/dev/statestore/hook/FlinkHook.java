package dev.statestore.hook;

import java.nio.file.Path;
import java.util.concurrent.Callable;

/**
 * Callbacks for Flink's instrumented state downloader. No method throws: after any failure, Flink downloads the file as
 * it would without the hook.
 */
public final class FlinkHook {
    private FlinkHook() {}

    /** Returns true if {@code destination} now contains the bytes of {@code handle}, so Flink skips the download. */
    public static boolean serveFromCache(Object handle, Path destination, Object closeableRegistry) {
        try {
            String uri = getUri(handle);
            Callable<Boolean> isCancelled = new Callable<Boolean>() {
                @Override
                public Boolean call() throws ReflectiveOperationException {
                    return (Boolean) Reflection.callMethod(closeableRegistry, "isClosed");
                }
            };
            if (uri == null || isCancelled.call()) {
                return false;
            } else if (Agent.cache.serveFile(uri, getSize(handle), destination, isCancelled)) {
                return true;
            }
            Agent.status.recordBytes(Status.Outcome.MISSED, getSize(handle));
        } catch (Throwable failure) {
            Agent.status.recordError("could not use the cache: " + failure);
        }
        return false;
    }

    /**
     * Excludes a file that the cache can serve from Flink 2's bulk copy, which bypasses {@link #serveFromCache}.
     * {@code canCopyInBulk} is Flink's original result.
     */
    public static boolean shouldCopyInBulk(boolean canCopyInBulk, Object handleAndLocalPath) {
        if (!canCopyInBulk) {
            return false;
        }
        try {
            Object handle = Reflection.callMethod(handleAndLocalPath, "getHandle");
            String uri = getUri(handle);
            if (uri != null && Agent.cache.canServe(uri)) {
                return false;
            }
            Agent.status.recordBytes(Status.Outcome.MISSED, getSize(handle));
        } catch (Throwable failure) {
            Agent.status.recordError("could not use the cache: " + failure);
        }
        return true;
    }

    /** Returns the URI that identifies {@code handle} in the cache, or null if its bytes are inline in the metadata. */
    private static String getUri(Object handle) throws ReflectiveOperationException {
        switch (handle.getClass().getSimpleName()) {
            case "FileStateHandle":
            case "RelativeFileStateHandle":
                return Reflection.callMethod(handle, "getFilePath").toString();
            case "SegmentFileStateHandle":
                return Reflection.callMethod(handle, "getFilePath")
                        + "#" + Reflection.callMethod(handle, "getStartPos");
            default:
                return null;
        }
    }

    private static long getSize(Object handle) throws ReflectiveOperationException {
        return (Long) Reflection.callMethod(handle, "getStateSize");
    }
}
