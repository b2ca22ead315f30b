package dev.statestore.hook;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Invalidates Flink's local recovery copies, {@code localState/aid_A/jid_J/vtx_V/chk_N/BACKEND}. They consist of hard
 * links to RocksDB's files, so a restore from a copy would read the same corrupt file again.
 *
 * <p>A checkpoint in progress lists and uploads its copy, and would complete without an SST that was deleted before the
 * listing. This class therefore deletes no file. It renames the copy's directory, which makes Flink restore from the
 * object store. Flink later deletes the renamed directory together with its {@code chk_N}.
 */
final class FlinkLocalState {
    private static final Pattern SST_PATH = Pattern.compile("/\\S+?\\.sst");
    private static final String[] DIRECTORY_PREFIXES = {"aid_", "jid_", "vtx_", "chk_", ""};
    /** Flink writes this file into {@code chk_N} when the subtask's upload has finished. */
    private static final String UPLOADED_MARKER = "_task_state_snapshot";
    private static final String INVALID_SUFFIX = ".invalid";

    private FlinkLocalState() {}

    /**
     * Invalidates the copies that link the SST named in {@code errorMessage}. If it names no existing SST, invalidates
     * every copy whose upload has finished, which costs another job at most a download.
     */
    static void invalidateCopies(Path podDirectory, String errorMessage) throws IOException {
        File corruptFile = findCorruptFile(errorMessage);
        for (File copy : listCopies(podDirectory.toFile(), corruptFile)) {
            boolean isSuspect = corruptFile == null
                    ? new File(copy.getParentFile(), UPLOADED_MARKER).exists()
                    : containsLink(copy, corruptFile);
            if (isSuspect && !copy.getName().endsWith(INVALID_SUFFIX)) {
                // Fails only if Flink or another task's thread has removed the copy first.
                copy.renameTo(new File(copy.getPath() + INVALID_SUFFIX));
            }
        }
    }

    private static File findCorruptFile(String errorMessage) {
        for (Matcher matcher = SST_PATH.matcher(errorMessage); matcher.find(); ) {
            File file = new File(matcher.group());
            if (file.isFile()) {
                return file;
            }
        }
        return null;
    }

    private static List<File> listCopies(File podDirectory, File corruptFile) {
        Set<File> workingDirectories = new LinkedHashSet<>(listChildren(podDirectory));
        // If the job configures a separate disk for RocksDB, its working directory is an ancestor of corruptFile.
        for (File ancestor = corruptFile; ancestor != null; ancestor = ancestor.getParentFile()) {
            workingDirectories.add(ancestor);
        }
        List<File> directories = new ArrayList<>();
        for (File workingDirectory : workingDirectories) {
            directories.add(new File(workingDirectory, "localState"));
        }
        for (String prefix : DIRECTORY_PREFIXES) {
            List<File> parents = directories;
            directories = new ArrayList<>();
            for (File parent : parents) {
                for (File child : listChildren(parent)) {
                    if (child.getName().startsWith(prefix) && child.isDirectory()) {
                        directories.add(child);
                    }
                }
            }
        }
        return directories;
    }

    private static List<File> listChildren(File directory) {
        File[] children = directory.listFiles();
        return Arrays.asList(children == null ? new File[0] : children);
    }

    /** Compares inodes, because different RocksDB instances use the same SST file names. */
    private static boolean containsLink(File copy, File file) throws IOException {
        try {
            return Files.isSameFile(new File(copy, file.getName()).toPath(), file.toPath());
        } catch (NoSuchFileException absent) {
            return false;
        }
    }
}
