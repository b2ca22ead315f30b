package dev.statestore.hook;

import java.io.File;
import java.io.IOException;
import java.math.BigInteger;
import java.nio.charset.StandardCharsets;
import java.nio.file.FileSystemException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;

/** Reads the cache directory that the follower ({@code statestore prefetch}) writes. */
final class Cache {
    /** The size to pass if the engine does not know the file's size. The size in {@code sums/} applies instead. */
    static final long UNKNOWN_SIZE = Long.MIN_VALUE;

    /** The maximum time that a request may go without progress. */
    private static final long STALL_TIMEOUT_MS = 2_000;
    /** The follower updates the heartbeat file twice a second, as long as it can download. */
    private static final long HEARTBEAT_TTL_MS = 3_000;
    /** After a request stalls, none is made for this long, so that a restore does not time out once per file. */
    private static final long STALL_BACKOFF_MS = 60_000;
    /** Deleted files are removed from {@link #servedFiles} whenever its size is a multiple of this. */
    private static final int PRUNE_INTERVAL_FILES = 10_000;

    private final Path root;
    private final Status status;
    /** Maps the destination of each served file to its cached object. */
    private final Map<Path, Path> servedFiles = new ConcurrentHashMap<>();
    private volatile long lastStallMs;
    private volatile boolean corruptionDetected;

    Cache(Path root, Status status) {
        this.root = root;
        this.status = status;
    }

    /** Returns whether {@code uri} is cached or can be requested from the follower. */
    boolean canServe(String uri) throws NoSuchAlgorithmException {
        return !corruptionDetected
                && (Files.exists(root.resolve("objects").resolve(computeKey(uri))) || isFollowerAvailable());
    }

    /**
     * Links or copies the cached object for {@code uri} to {@code destination}. If the object is not cached, requests
     * it from the follower and waits. Returns false on a miss, which the caller must record in the status.
     */
    boolean serveFile(String uri, long size, Path destination, Callable<Boolean> isCancelled) throws Exception {
        Path object = root.resolve("objects").resolve(computeKey(uri));
        Status.Outcome outcome = Status.Outcome.LINKED;
        if (corruptionDetected) {
            return false;
        } else if (!linkOrCopy(object, size, destination)) {
            if (!isFollowerAvailable()) {
                return false;
            }
            outcome = Status.Outcome.AWAITED;
            waitForObject(uri, object, isCancelled);
            if (!linkOrCopy(object, size, destination)) {
                return false;
            }
        }
        status.recordBytes(outcome, destination.toFile().length());
        return true;
    }

    /**
     * Deletes every cached object that this JVM was served, and disables the cache for this JVM. Also deletes the
     * served files in any directory that {@code errorMessage} names.
     */
    void discardServedFiles(String errorMessage) throws IOException {
        for (Map.Entry<Path, Path> entry : servedFiles.entrySet()) {
            // Spark's retry would reuse the files that remain in the failed state store's directory.
            if (errorMessage.contains(entry.getKey().getParent() + "/")) {
                Files.deleteIfExists(entry.getKey());
            }
            if (!corruptionDetected) {
                status.recordError("RocksDB reported corruption, so the files that came from the cache were discarded");
                Files.deleteIfExists(entry.getValue());
            }
        }
        corruptionDetected |= !servedFiles.isEmpty();
    }

    private boolean linkOrCopy(Path object, long expectedSize, Path destination) throws IOException {
        boolean isComplete = false;
        try {
            long actualSize = Files.size(object);
            long size = expectedSize == UNKNOWN_SIZE ? readRecordedSize(object) : expectedSize;
            if (actualSize != size) {
                Files.delete(object);
                return false;
            }
            Files.createDirectories(destination.getParent());
            Files.deleteIfExists(destination);
            // Only SST files are immutable. A write to a hard link of any other file would modify the cached object.
            if (!destination.toString().endsWith(".sst") || !tryHardLink(object, destination)) {
                Files.copy(object, destination);
            }
            recordServedFile(destination, object);
            isComplete = Files.size(destination) == size;
        } catch (NoSuchFileException absent) {
            return false;
        } finally {
            // The engine's fallback download would fail on an existing file, or write through the hard link.
            if (!isComplete) {
                Files.deleteIfExists(destination);
            }
        }
        return isComplete;
    }

    /** Returns the size that the follower verified against the checkpoint, or -1 if the record has none. */
    private long readRecordedSize(Path object) throws IOException {
        try (Scanner sums = new Scanner(root.resolve("sums").resolve(object.getFileName()))) {
            return sums.hasNextLong() ? sums.nextLong() : -1;
        }
    }

    private void recordServedFile(Path destination, Path object) {
        servedFiles.put(destination, object);
        if (servedFiles.size() % PRUNE_INTERVAL_FILES == 0) {
            servedFiles.keySet().removeIf(file -> !Files.exists(file));
        }
    }

    /** Returns false if {@code destination} is on another mount. A local copy is then still faster than a download. */
    private static boolean tryHardLink(Path object, Path destination) throws IOException {
        try {
            Files.createLink(destination, object);
            return true;
        } catch (FileSystemException unsupported) {
            return false;
        }
    }

    /**
     * Writes a request file for {@code uri} and waits for {@code object}. The follower updates the request's
     * modification time while it receives bytes, and deletes the request when the download completes or fails.
     */
    private void waitForObject(String uri, Path object, Callable<Boolean> isCancelled) throws Exception {
        File request = root.resolve("wanted").resolve(object.getFileName()).toFile();
        try {
            Files.write(request.toPath(), uri.getBytes(StandardCharsets.UTF_8));
            long lastModifiedMs = 0;
            long lastProgressNs = System.nanoTime();
            while (!Files.exists(object) && !isCancelled.call()) {
                long modifiedMs = request.lastModified();
                if (modifiedMs == 0) {
                    return;
                } else if (modifiedMs != lastModifiedMs) {
                    lastModifiedMs = modifiedMs;
                    lastProgressNs = System.nanoTime();
                } else if (System.nanoTime() - lastProgressNs > STALL_TIMEOUT_MS * 1_000_000) {
                    lastStallMs = System.currentTimeMillis();
                    return;
                }
                Thread.sleep(10);
            }
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
        } finally {
            request.delete();
        }
    }

    private boolean isFollowerAvailable() {
        long now = System.currentTimeMillis();
        return now - lastStallMs > STALL_BACKOFF_MS
                && now - root.resolve("heartbeat").toFile().lastModified() < HEARTBEAT_TTL_MS;
    }

    /** Returns the SHA-256 of {@code uri} in hex. The follower must compute the same key. */
    static String computeKey(String uri) throws NoSuchAlgorithmException {
        byte[] digest = MessageDigest.getInstance("SHA-256").digest(uri.getBytes(StandardCharsets.UTF_8));
        // Setting bit 256 preserves the leading zeros.
        return new BigInteger(1, digest).setBit(256).toString(16).substring(1);
    }
}
