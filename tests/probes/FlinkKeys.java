import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.Arrays;
import java.util.jar.JarFile;
import java.util.stream.Collectors;
import java.util.zip.ZipEntry;
import org.apache.flink.configuration.ConfigOption;

/** Prints every configuration key that a Flink jar defines, with its value type or its enum constants. */
public final class FlinkKeys {
    private FlinkKeys() {}

    public static void main(String[] args) throws Exception {
        Method typeGetter = ConfigOption.class.getDeclaredMethod("getClazz");
        typeGetter.setAccessible(true);
        try (JarFile jar = new JarFile(args[0])) {
            for (String file : jar.stream().map(ZipEntry::getName).toList()) {
                if (!file.matches("org/apache/flink/(configuration|.*state|changelog)/.*Options\\.class")) {
                    continue;
                }
                for (Field field : Class.forName(file.replace(".class", "").replace('/', '.')).getFields()) {
                    if (Modifier.isStatic(field.getModifiers()) && field.get(null) instanceof ConfigOption<?> option) {
                        System.out.println(option.key() + " " + describeType((Class<?>) typeGetter.invoke(option)));
                    }
                }
            }
        }
    }

    private static String describeType(Class<?> type) {
        return type.isEnum()
                ? Arrays.stream(type.getEnumConstants()).map(Object::toString).collect(Collectors.joining("|"))
                : type.getSimpleName();
    }
}
