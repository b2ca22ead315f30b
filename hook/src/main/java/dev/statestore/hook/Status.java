package dev.statestore.hook;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.StandardCopyOption;
import java.util.Arrays;
import java.util.StringJoiner;
import java.util.TreeMap;

/** The hook's byte counts and first error. The node agent forwards the JSON status file to the operator. */
final class Status {
    enum Outcome { LINKED, AWAITED, MISSED }

    private static final int FORMAT_VERSION = 1;
    private static final int MAX_ERROR_LENGTH = 300;
    /** A worker can take part in many restores, so bytes are counted per period. At least 15 minutes are kept. */
    private static final long PERIOD_MS = 5_000;
    private static final int MAX_PERIODS = 180;

    /** Null in a coordinator, which the operator queries over HTTP. */
    private final Path file;
    /** By period number: the time of the period's last file in ms, followed by the bytes of each {@link Outcome}. */
    private final TreeMap<Long, long[]> periods = new TreeMap<>();
    private boolean isJemallocLoaded;
    private String error;
    private boolean hasFatalError;

    Status(Path file) {
        this.file = file;
    }

    void initialize() throws IOException {
        initialize(Paths.get("/proc/self/maps"));
    }

    /** Detects jemalloc among the memory mappings in {@code mapsFile}, and writes the first status file. */
    synchronized void initialize(Path mapsFile) throws IOException {
        isJemallocLoaded = new String(Files.readAllBytes(mapsFile), StandardCharsets.ISO_8859_1)
                .contains("libjemalloc");
        // In an emptyDir volume, the pod's directory does not exist yet.
        Files.createDirectories(file.getParent());
        writeFile();
    }

    synchronized void recordBytes(Outcome outcome, long size) {
        recordBytes(outcome, size, System.currentTimeMillis());
    }

    synchronized void recordBytes(Outcome outcome, long size, long nowMs) {
        periods.putIfAbsent(nowMs / PERIOD_MS, new long[1 + Outcome.values().length]);
        long[] period = periods.get(nowMs / PERIOD_MS);
        period[0] = nowMs;
        period[1 + outcome.ordinal()] += size;
        if (periods.size() > MAX_PERIODS) {
            periods.pollFirstEntry();
        }
        writeFile();
    }

    /** Records only the first error, because later errors are usually caused by it. */
    synchronized void recordError(String message) {
        if (error == null) {
            System.err.println("statestore: " + message);
            error = truncateMessage(message);
            writeFile();
        }
    }

    /** Records an error after which a TaskManager cannot provide reserve slots safely. */
    synchronized void recordFatalError(String message) {
        hasFatalError = true;
        recordError(message);
    }

    synchronized boolean hasFatalError() {
        return hasFatalError;
    }

    /** Records {@code failure} if the engine is incompatible, and otherwise only logs it. Returns the message. */
    String recordFailure(String context, Throwable failure) {
        String message = context + ": " + Reflection.unwrap(failure);
        if (Reflection.isIncompatibility(failure)) {
            recordError(message);
        } else {
            System.err.println("statestore: " + message);
        }
        return truncateMessage(message);
    }

    private static String truncateMessage(String message) {
        return message.substring(0, Math.min(message.length(), MAX_ERROR_LENGTH));
    }

    synchronized String getError() {
        return error;
    }

    /** Returns {@code text} as a JSON string. A JSON library would more than double the jar's size. */
    static String quoteJson(String text) {
        if (text == null) {
            return "null";
        }
        StringBuilder json = new StringBuilder("\"");
        for (char character : text.toCharArray()) {
            boolean needsEscape = character < ' ' || character == '"' || character == '\\';
            json.append(needsEscape ? String.format("\\u%04x", (int) character) : String.valueOf(character));
        }
        return json.append('"').toString();
    }

    private void writeFile() {
        if (file == null) {
            return;
        }
        StringJoiner periodsJson = new StringJoiner(",", "[", "]");
        for (long[] period : periods.values()) {
            periodsJson.add(Arrays.toString(period));
        }
        String json = "{\"version\":" + FORMAT_VERSION
                + ",\"jemalloc\":" + isJemallocLoaded
                + ",\"periods\":" + periodsJson
                + ",\"problem\":" + quoteJson(error) + "}\n";
        try {
            Path temporaryFile = file.resolveSibling(file.getFileName() + ".next");
            Files.write(temporaryFile, json.getBytes(StandardCharsets.UTF_8));
            Files.move(temporaryFile, file, StandardCopyOption.ATOMIC_MOVE);
        } catch (IOException failure) {
            recordError("could not write the status file " + file + ": " + failure);
        }
    }
}
